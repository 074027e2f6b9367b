// The CPU kernels of one build. `strategy` names the way that `run` takes for a plan.
#pragma once

#include "xla_ffi/cpu/runtime/threads.h"
#include "xla_ffi/plan/plans.h"

namespace jaxgrad::cpu::JAXGRAD_ISA {

void run(const CopyPlan&, const Threads&);
void run(const ReducePlan&, const Threads&);
void run(const MultiplyPlan&, const Threads&);
void run(const MultiplyGradPlan&, const Threads&);
void run(const RaggedExpandPlan&, const Threads&);
void run(const SegmentSumPlan&, const Threads&);
void run(const MirrorPlan&, const Threads&);
void run(const FoldPlan&, const Threads&);
void run(const PoolPlan&, const Threads&);
void run(const PoolGradPlan&, const Threads&);
void run(const MaxPoolPlan&, const Threads&);
void run(const MaxPoolGradPlan&, const Threads&);
void run(const ConvPlan&, const Threads&);
void run(const ConvFilterGradPlan&, const Threads&);
void run(const EdgeSumPlan&, const Threads&);
void run(const EdgeTakePlan&, const Threads&);
void run(const EdgeDotsPlan&, const Threads&);
void run(const ResizePlan&, const Threads&);
void run(const NormPlan&, const Threads&);
void run(const NormGradPlan&, const Threads&);
void run(const ExpSumsPlan&, const Threads&);
void run(const ExpSumsGradPlan&, const Threads&);
void run(const AttentionPlan&, const Threads&);
void run(const AttentionGradPlan&, const Threads&);
void run(const ProductPlan&, const Threads&);
void run(const LimitPlan&, const Threads&);

const char* strategy(const CopyPlan&);
const char* strategy(const ReducePlan&);
const char* strategy(const MultiplyPlan&);
const char* strategy(const MultiplyGradPlan&);
const char* strategy(const RaggedExpandPlan&);
const char* strategy(const SegmentSumPlan&);
const char* strategy(const Hermitian&);
const char* strategy(const PoolPlan&);
const char* strategy(const PoolGradPlan&);
const char* strategy(const MaxPoolPlan&);
const char* strategy(const MaxPoolGradPlan&);
const char* strategy(const ConvPlan&);
const char* strategy(const ConvFilterGradPlan&);
const char* strategy(const EdgeSumPlan&);
const char* strategy(const EdgeTakePlan&);
const char* strategy(const EdgeDotsPlan&);
const char* strategy(const ResizePlan&);
const char* strategy(const Normalization&);
const char* strategy(const Exponentials&);
const char* strategy(const Attention&);
const char* strategy(const ProductPlan&);
const char* strategy(const LimitPlan&);

}  // namespace jaxgrad::cpu::JAXGRAD_ISA

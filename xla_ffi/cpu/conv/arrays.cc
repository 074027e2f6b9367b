#include "xla_ffi/cpu/conv/arrays.h"

namespace jaxgrad::cpu::JAXGRAD_ISA {
namespace {

int64_t offset_in(const Walk<1>& walk, int64_t index) {
  int64_t offset = 0;
  for (int a = 0; a < walk.rank; index /= walk.axes[a++].size) {
    offset += index % walk.axes[a].size * walk.axes[a].stride[0];
  }
  return offset;
}

Batch batch(const Convolution& conv, void* data, int64_t Taps::* extent, int64_t per_group) {
  const Triple size = for_axes([&](int a) { return conv.axes[a].*extent; });
  const int64_t channels = conv.groups * per_group;
  return {{conv.dtype, data, size, conv.channels_last ? channels : 1},
          channels * size.volume(),
          conv.channels_last ? 1 : size.volume()};
}

// Calls `f` with the regions of a filter's piece, and for each its place and pitches in the stage.
template <typename F>
void for_each_region(const Convolution& conv, const Weights& weights, const FilterPiece& piece,
                     const F& f) {
  const Triple size = for_axes([&](int a) { return conv.axes[a].taps; });
  const int64_t taps = size.volume(), outputs = conv.groups * conv.outputs;
  const bool last = conv.channels_last, inputs_are_inner = last == conv.swapped;
  const int64_t per_tap = last ? conv.inputs * outputs : 1, per_pair = last ? 1 : taps;
  const int64_t per_input = per_pair * (inputs_are_inner ? 1 : outputs),
                per_output = per_pair * (inputs_are_inner ? conv.inputs : 1);
  const int64_t start = piece.set * taps * conv.inputs * outputs + piece.input * per_input +
                        piece.outputs.offset * per_output;
  const int64_t tap_pitch = piece.depth * piece.width;

  const auto transfer = [&](const Triple& all, int64_t stride, int64_t offset, const Region& region,
                            int64_t at, const Triple& pitches) {
    const Maps maps{weights.dtype, weights.filter, all, stride};
    const Channels channels{start + offset, piece.outputs.stride * per_output, piece.outputs.count};
    f(maps, channels, region, at, pitches);
  };
  const auto& [begin, extent] = piece.taps;
  if (last && piece.depth > 1) {  // A tap's inputs lie in one run.
    const Triple run{1, 1, piece.depth};
    const Cover each(extent, {1, 1, 1});
    for (int64_t i = 0; i < each.count(); ++i) {
      const Triple at = each[i].begin;
      const int64_t tap = ((begin[0] + at[0]) * size[1] + begin[1] + at[1]) * size[2] + begin[2];
      transfer(run, per_input, (tap + at[2]) * per_tap, {{}, run}, i * tap_pitch,
               pitches_of(run, piece.width));
    }
  } else if (!last && inputs_are_inner && extent.volume() == taps) {  // So do all of an output's.
    const Triple run{1, piece.depth, taps};
    transfer(run, 1, 0, {{}, run}, 0, {0, piece.width, tap_pitch});
  } else {
    for (int64_t i = 0; i < piece.depth; ++i) {
      transfer(size, per_tap, i * per_input, piece.taps, i * piece.width,
               pitches_of(extent, tap_pitch));
    }
  }
}

template <typename T>
void add_parts(const Real<T>* parts, int64_t count, int64_t apart, int64_t size, T* result,
               const Threads& threads) {
  parallel_for(threads, ceil_div(size, kLanes<T>), count * size * sizeof(Real<T>),
               [&](int64_t begin, int64_t end) {
                 for (int64_t i = begin * kLanes<T>; i < end * kLanes<T>; i += kLanes<T>) {
                   const int64_t lanes = std::min<int64_t>(kLanes<T>, size - i);
                   Total<Real<T>> total{};
                   for (int64_t part = 0; part < count; ++part)
                     total.add(load(parts + part * apart + i, lanes));
                   store(result + i, total.rounded(), lanes);
                 }
               });
}

}  // namespace

int64_t example_of(const Convolution& conv, int64_t set, int64_t sharer) {
  return offset_in(conv.sets, set) + offset_in(conv.sharers, sharer);
}

Batch Batch::of_x(const Convolution& conv) { return batch(conv, conv.x, &Taps::size, conv.inputs); }

Batch Batch::like_y(const Convolution& conv, void* data) {
  return batch(conv, data, &Taps::count, conv.outputs);
}

template <bool kLoads>
void move_filter(const Convolution& conv, const Weights& weights, const FilterPiece& piece,
                 void* stage) {
  for_each_region(conv, weights, piece,
                  [&](const Maps& maps, const Channels& channels, const Region& region, int64_t at,
                      const Triple& pitches) {
                    Floats* to = static_cast<Floats*>(stage) + at;
                    kLoads ? load_stage(maps, channels, region, to, pitches)
                           : store_stage(maps, channels, region, to, pitches);
                  });
}

void prefetch_filter(const Convolution& conv, const Weights& weights, const FilterPiece& piece,
                     Prefetcher& ahead) {
  for_each_region(conv, weights, piece,
                  [&](const Maps& maps, const Channels& channels, const Region& region, int64_t,
                      const Triple&) { ahead.add(maps, channels, region); });
}

template <bool kLoads>
void move_bias(const Convolution& conv, const Weights& weights, int64_t set,
               const Channels& outputs, void* stage) {
  const Maps maps{weights.dtype, weights.bias, {1, 1, 1}, 1};
  const Channels channels{set * conv.groups * conv.outputs + outputs.offset, outputs.stride,
                          outputs.count};
  kLoads ? load_stage(maps, channels, {{}, maps.size}, stage, 0)
         : store_stage(maps, channels, {{}, maps.size}, stage, 0);
}

template void move_filter<false>(const Convolution&, const Weights&, const FilterPiece&, void*);
template void move_filter<true>(const Convolution&, const Weights&, const FilterPiece&, void*);
template void move_bias<false>(const Convolution&, const Weights&, int64_t, const Channels&, void*);
template void move_bias<true>(const Convolution&, const Weights&, int64_t, const Channels&, void*);

Parts::Parts(const ConvFilterGradPlan& plan, int64_t wanted) : plan_(plan) {
  const int64_t outputs = plan.sets.size() * plan.groups * plan.outputs;
  filter_size_ = outputs * plan.inputs;
  for (const Taps& axis : plan.axes) filter_size_ *= axis.taps;
  bias_size_ = plan.bias ? outputs : 0;
  item_bytes_ = plan.dtype == DType::kF64 ? sizeof(double) : sizeof(float);
  const int64_t room = plan.scratch.bytes / item_bytes_ / (filter_size_ + bias_size_);
  // A power of two keeps most numbers of threads equally busy.
  count_ = std::bit_floor<uint64_t>(std::max<int64_t>(1, std::min(wanted, room)));
}

Weights Parts::operator[](int64_t part) const {
  if (count_ == 1) return Weights::of(plan_);
  std::byte* filter = static_cast<std::byte*>(plan_.scratch.data) +
                      part * (filter_size_ + bias_size_) * item_bytes_;
  return {plan_.dtype == DType::kF64 ? DType::kF64 : DType::kF32, filter,
          filter + filter_size_ * item_bytes_};
}

void Parts::add_up(const Threads& threads) const {
  if (count_ == 1) return;
  visit_real(plan_.dtype, [&]<typename T>(T) {
    const auto* parts = static_cast<const Real<T>*>(plan_.scratch.data);
    const int64_t apart = filter_size_ + bias_size_;
    add_parts(parts, count_, apart, filter_size_, static_cast<T*>(plan_.filter), threads);
    add_parts(parts + filter_size_, count_, apart, bias_size_, static_cast<T*>(plan_.bias),
              threads);
  });
}

}  // namespace jaxgrad::cpu::JAXGRAD_ISA

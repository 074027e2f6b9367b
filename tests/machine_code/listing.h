// The kernels of a binary, as `cuobjdump -sass -res-usage` lists them for sm_90.
#pragma once

#include <cstdint>
#include <map>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace jaxgrad::machine_code {

// A gap in this interpreter. A fault in a kernel is a std::runtime_error.
struct UnknownInstruction : std::logic_error {
  using std::logic_error::logic_error;
};

// The numbers of the registers that read as zero, and of the predicate that reads as true.
inline constexpr int kZero = 255, kUniformZero = 63, kTrue = 7;

struct Operand {
  enum Kind : uint8_t {
    kRegister,          // R4
    kUniform,           // UR4, which a warp's lanes share
    kPredicate,         // P0
    kUniformPredicate,  // UP0
    kInteger,           // 0x1f
    kReal,              // 0.5. Its value is a float's bits, or the upper half of a double's.
    kConstant,          // c[0x0][R0+0x210], in the bank that holds the parameters
    kAddress,           // [R2.64+UR4+0x10]
    kName,              // SR_TID.X, B0, PR
  };
  Kind kind = kPredicate;
  int number = kTrue, uniform = kUniformZero;  // The second is for the two kinds with brackets.
  int64_t value = 0;
  bool negated = false, inverted = false, absolute = false;  // -R0 or !P0, ~R0, |R0|
  bool is_wide = false, is_high_half = false;                // R2.64, R0.H1_H1
  std::string name;

  bool is_predicate() const { return kind == kPredicate || kind == kUniformPredicate; }
};

// The suffixes that can change what an instruction does.
inline constexpr std::string_view kModifiers[] = {
    "LT",   "LE",   "GT",   "GE",  "EQ",  "NE",      "LTU", "LEU", "GTU", "GEU",    "EQU",
    "NEU",  "NAN",  "NUM",  "OR",  "XOR", "EX",      "X",   "HI",  "L",   "W",      "WIDE",
    "SX32", "U8",   "S8",   "U16", "S16", "U32",     "S32", "U64", "S64", "64",     "128",
    "F16",  "BF16", "F32",  "F64", "FTZ", "RP",      "RM",  "RZ",  "RSQ", "RCP64H", "ALL",
    "UP",   "DOWN", "BFLY", "DIV", "RED", "BF16_V2", "RELU"};

// Made from a suffix while compiling, so that a wrong one is an error then.
struct Modifier {
  consteval Modifier(const char* name) {
    for (int i = 0; kModifiers[i] != name; ++i) bit <<= 1;
  }
  uint64_t bit = 1;
};

class Step;

struct Instruction {
  std::string text, opcode;  // The opcode has no suffixes, nor the U of a uniform instruction.
  uint64_t modifiers = 0;
  bool is_known = true;  // Whether all its suffixes and operands are.
  Operand guard;
  std::vector<Operand> operands;  // Results first.
  std::vector<Operand> carries;  // The predicates that an addition sets, which are not among those.
  // A load signals one of six scoreboards when it lands, and a reader waits for some. Both are
  // masks.
  int signals = 0, awaits = 0;
  void (*action)(Step&) = nullptr;  // Found when it first runs.

  bool has(Modifier modifier) const { return modifiers & modifier.bit; }
  // Of what a load or a store moves for each lane.
  int bytes() const {
    return has("128")                 ? 16
           : has("64")                ? 8
           : has("U16") || has("S16") ? 2
           : has("U8") || has("S8")   ? 1
                                      : 4;
  }
};

// An address in the code counts bytes, and an instruction has this many.
inline constexpr int kInstructionBytes = 16;

struct Function {
  std::vector<Instruction> code;
  int registers = 0, constant_bytes = 0;
  int64_t launches = 0;
};

// By mangled name.
std::map<std::string, Function> read_listing(const std::string& text);

}  // namespace jaxgrad::machine_code

#include "xla_ffi/cpu/conv/schedule.h"

namespace jaxgrad::cpu::JAXGRAD_ISA {
namespace {

// Of x at one position. With more, too few positions would fit in its stage. One tap has no
// halo, and takes twice that.
constexpr int64_t kMostDepthBytes = 256;

int lanes_of(DType dtype) { return dtype == DType::kF64 ? kLanes<double> : kLanes<float>; }

// The positions of x that one output reads through so many taps.
double reach(const Taps& axis, int64_t taps) {
  return static_cast<double>((taps - 1) * axis.dilation) / axis.spacing + 1;
}

// All the taps, unless they or what one output reads are too many.
Triple choose_taps(const Convolution& conv, int64_t most_taps, int64_t most_read) {
  Triple taps = for_axes([&](int a) { return conv.axes[a].taps; });
  while (true) {
    double read = 1, longest = 0;
    int cut = 0;
    for (int a = 0; a < 3; ++a) {
      const double along = reach(conv.axes[a], taps[a]);
      read *= along;
      if (taps[a] > 1 && along > longest) longest = along, cut = a;
    }
    if (taps.volume() <= most_taps && read <= most_read) return taps;
    taps[cut] = ceil_div(taps[cut], 2);
  }
}

}  // namespace

Lanes choose_lanes(const Convolution& conv) {
  const int lanes = lanes_of(conv.dtype);
  const auto filled = [&](int64_t n) {
    return static_cast<double>(n) / (ceil_div(n, lanes) * lanes);
  };
  // Rough shares of the peak. Only with kOutputs does a load serve several products.
  const double outputs = filled(conv.outputs) * (conv.inputs > 1 || conv.groups == 1 ? 1 : 0.3);
  // Many inputs put the groups far apart, and they are gathered again for each output.
  const bool has_many_inputs = conv.inputs >= 8;
  const double groups = filled(conv.groups) * (has_many_inputs ? 0.1 : 0.55);
  const bool interleaves = conv.inputs == 1 && conv.outputs == 1 && conv.groups <= kMaxWidth;
  double tiles = !conv.channels_last || interleaves ? 0.35 : 0;
  if (has_many_inputs || (conv.groups == 1 && conv.inputs > 1)) {
    // Tiles are staged again for each output, which few taps do not repay, and may be too few.
    double taps = 1, positions = 1;
    for (const Taps& axis : conv.axes) taps *= axis.taps, positions *= axis.count;
    tiles *=
        taps / (taps + 6) * std::min(1.0, conv.sharers.size() * std::ceil(positions / 256) / lanes);
  }
  if (outputs > std::max(groups, tiles) && conv.outputs > 1) return Lanes::kOutputs;
  if (tiles > groups) return Lanes::kTiles;
  return conv.groups > 1 ? Lanes::kGroups : Lanes::kOutputs;
}

Schedule::Schedule(const Convolution& conv, int64_t wanted)
    : conv(conv), lanes(choose_lanes(conv)), vector_lanes(lanes_of(conv.dtype)) {
  const auto even_blocks = [&](int64_t channels, int64_t most_width) {
    const int64_t vectors = ceil_div(channels, vector_lanes);
    return ceil_div(vectors, ceil_div(vectors, most_width)) * vector_lanes;
  };
  if (lanes == Lanes::kOutputs) {
    channels_ = even_blocks(conv.outputs, kPanelWidth);
    // Deep slices add to the sums less often, and shallow ones leave room for more positions.
    double taps = 1;
    for (const Taps& axis : conv.axes) taps *= axis.taps;
    const int64_t fitting = kFilterBytes / kVectorBytes / (taps * channels_);
    const int64_t most_width =
        std::clamp<int64_t>(fitting, 1, kMostDepthBytes / kVectorBytes * (taps == 1 ? 2 : 1));
    depth_ = std::min(conv.inputs, even_blocks(conv.inputs, most_width));
    blocks_ = conv.groups * ceil_div(conv.outputs, channels_);
  } else {
    if (lanes == Lanes::kGroups) {
      channels_ = even_blocks(conv.groups, conv.channels_last ? kMaxWidth : 1);
    } else {
      channels_ = conv.channels_last ? conv.groups : 1;
    }
    depth_ = 1;
    blocks_ = conv.outputs * ceil_div(conv.groups, channels_);
  }

  const int64_t y_bytes = slice(0, 0).width * kVectorBytes;
  const int64_t most_read = kXBytes / (slice(0, 0).x_width * kVectorBytes);
  taps_ = choose_taps(conv, kFilterBytes / (y_bytes * depth_), most_read / 4);

  TileLimits limits{};
  for (int a = 0; a < 3; ++a) {
    const Taps& axis = conv.axes[a];
    limits.count[a] = axis.count;
    limits.step[a] =
        axis.count > 1
            ? std::min<double>(static_cast<double>(axis.stride) / axis.spacing, most_read)
            : 0;
    limits.halo[a] = reach(axis, taps_[a]) - limits.step[a];
    limits.multiple[a] = axis.spacing;
  }
  limits.most_read = most_read;
  limits.most_results = kYBytes / y_bytes;
  limits.position_bytes = conv.channels_last && lanes != Lanes::kTiles
                              ? y_bytes
                              : sizeof(float) * (conv.channels_last ? channels_ : 1);
  const int64_t sharers = conv.sharers.size(), others = conv.sets.size() * blocks_;
  limits.wanted_tiles =
      ceil_div(ceil_div(wanted, others) * (lanes == Lanes::kTiles ? vector_lanes : 1), sharers);
  tile_ = choose_tile(limits);

  // Lanes share their tables, so their tiles must start alike between x's elements.
  const auto aligned = [&](int a) {
    return tile_[a] == limits.count[a] || tile_[a] % limits.multiple[a] == 0;
  };
  if (lanes == Lanes::kTiles && aligned(0) && aligned(1) && aligned(2)) per_bundle_ = vector_lanes;
  if (lanes == Lanes::kOutputs && tile_.volume() == limits.count.volume()) {
    // Small maps go through the filter together.
    double read = 1;
    for (int a = 0; a < 3; ++a) read *= tile_[a] * limits.step[a] + limits.halo[a];
    const int64_t most =
        std::min({static_cast<int64_t>(most_read / read), limits.most_results / tile_.volume(),
                  ceil_div(sharers, ceil_div(wanted, others)), int64_t{Bundle::kMostTiles}});
    per_bundle_ = ceil_div(sharers, ceil_div(sharers, std::max<int64_t>(most, 1)));
  }
  for (int kind = 0; kind < 8; ++kind) {
    ends_[kind] = (kind ? ends_[kind - 1] : 0) +
                  ceil_div(sharers * tiles_of_kind(kind).volume(), per_bundle_);
  }
}

Triple Schedule::tiles_of_kind(int kind) const {
  return for_axes([&](int a) -> int64_t {
    return kind >> a & 1 ? conv.axes[a].count % tile_[a] != 0 : conv.axes[a].count / tile_[a];
  });
}

Cover Schedule::filter_regions() const {
  return {for_axes([&](int a) { return conv.axes[a].taps; }), taps_};
}

Bundle Schedule::bundle(int64_t set, int64_t index) const {
  int kind = 0;
  while (index >= ends_[kind]) ++kind;
  const Triple tiles = tiles_of_kind(kind);
  const int64_t first = (index - (kind ? ends_[kind - 1] : 0)) * per_bundle_;

  Bundle bundle;
  bundle.count = std::min<int64_t>(per_bundle_, conv.sharers.size() * tiles.volume() - first);
  bundle.extent =
      for_axes([&](int a) { return kind >> a & 1 ? conv.axes[a].count % tile_[a] : tile_[a]; });
  for (int k = 0; k < bundle.count; ++k) {
    int64_t i = first + k;
    for (int a = 2; a >= 0; i /= tiles[a--]) {
      bundle.tiles[k].begin[a] =
          kind >> a & 1 ? conv.axes[a].count - bundle.extent[a] : i % tiles[a] * tile_[a];
    }
    bundle.tiles[k].example = example_of(conv, set, i);
  }
  return bundle;
}

Slice Schedule::slice(int64_t block, int64_t index) const {
  Slice s;
  s.input = index * depth_;
  s.depth = std::min(depth_, conv.inputs - s.input);
  int64_t group, output;
  if (lanes == Lanes::kOutputs) {
    const int64_t per_group = blocks_ / conv.groups;
    group = block / per_group, output = block % per_group * channels_;
    s.count = std::min(channels_, conv.outputs - output), s.y_stride = 1;
    s.x_count = s.depth, s.x_stride = 1;
  } else {
    group = block / conv.outputs * channels_, output = block % conv.outputs;
    s.count = std::min(channels_, conv.groups - group), s.y_stride = conv.outputs;
    s.x_count = s.count, s.x_stride = conv.inputs;
  }
  s.first_x = group * conv.inputs + s.input;
  s.first_y = group * conv.outputs + output;
  s.width = lanes == Lanes::kTiles ? s.count : ceil_div(s.count, vector_lanes);
  s.x_width = lanes == Lanes::kOutputs ? ceil_div(s.depth, vector_lanes) : s.width;
  return s;
}

int64_t Schedule::cost() const {
  double results = conv.sets.size() * conv.sharers.size() * conv.groups * conv.outputs,
         terms = conv.inputs;
  for (const Taps& axis : conv.axes)
    results *= axis.count, terms *= ceil_div(axis.taps, axis.spacing);
  return std::min(results * (8 + terms / 4), 0x1p62);
}

}  // namespace jaxgrad::cpu::JAXGRAD_ISA

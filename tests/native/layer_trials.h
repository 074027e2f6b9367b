// Random calls of the kernels of products, norms, cross-entropy and attention, worked out naively.
#pragma once

#include "tests/native/trials.h"

namespace jaxgrad::fuzz {

class LayerTrials : public Trials {
 public:
  using Trials::Trials;
  static constexpr int kKinds = Trials::kKinds + 7;

  Trial make(int seed) {
    const int kind = seed % kKinds - Trials::kKinds;
    if (kind < 0) return Trials::make(seed % kKinds);
    if (kind == 6) return product();
    return kind < 2 ? norm(kind % 2) : kind < 4 ? exp_sums(kind % 2) : attention(kind % 2);
  }

 private:
  using Values = std::vector<Number>;
  static constexpr Type kFloat{DType::kF32, 4}, kBoolean{DType::kOther, 1};

  Type narrow() {
    constexpr Type kTypes[] = {{DType::kF16, 2}, {DType::kBF16, 2}, kFloat, kFloat};
    return kTypes[below(4)];
  }
  static Tensor holding(const Shape& sizes, const Values& values) {
    Tensor tensor(kFloat, sizes);
    for (size_t i = 0; i < values.size(); ++i) tensor.set<float>(i, values[i].real());
    return tensor;
  }
  static void expect(Trial& trial, Type type, const Shape& sizes, Values values) {
    trial.results.emplace_back(type, sizes);
    trial.values.push_back(std::move(values));
  }

  Trial product() {
    Shape sizes = shape(3);
    for (int64_t& size : sizes) size += below(2) && budget_ > 1500 ? 32 : 0;
    const int64_t batch = 1 + below(2), rows = sizes[0], terms = sizes[1], columns = sizes[2];
    const bool turns_a = below(2), turns_b = below(2), has_bias = below(2), has_residual = below(2),
               rectifies = below(2);
    const Type type = narrow();
    Tensor a = input(type, {batch, turns_a ? terms : rows, turns_a ? rows : terms}),
           b = input(below(4) ? type : narrow(),
                     {batch, turns_b ? columns : terms, turns_b ? terms : columns}),
           bias = input(narrow(), {1, 1, columns}),
           residual = input(narrow(), {batch, rows, columns});
    Values y(residual.size());
    for (int64_t i = 0; i < residual.size(); ++i) {
      const int64_t n = i / columns / rows, row = i / columns % rows, column = i % columns;
      y[i] = (has_bias ? bias[column] : 0) + (has_residual ? residual[i] : 0);
      for (int64_t t = 0; t < terms; ++t) {
        y[i] +=
            a[n * rows * terms + (turns_a ? t * rows + row : row * terms + t)].real() *
            b[n * terms * columns + (turns_b ? column * terms + t : t * columns + column)].real();
      }
      if (rectifies && y[i].real() < 0) y[i] = 0;
    }
    Trial trial;
    trial.kernel = "product_v1";
    trial.attributes = {{turns_a}, {turns_b}, {has_bias}, {has_residual}, {rectifies}};
    expect(trial, narrow(), residual.shape, y);
    trial.operands.push_back(std::move(a)), trial.operands.push_back(std::move(b));
    if (has_bias) trial.operands.push_back(std::move(bias));
    if (has_residual) trial.operands.push_back(std::move(residual));
    return trial;
  }

  // On (sets, rows, groups, members, run).
  Trial norm(bool backward) {
    Shape full = shape(5), axes{3};
    full[3] = std::min<int64_t>(full[3], Normalization::kMostMembers);
    if (const int64_t kind = below(4); kind < 2) {
      full[kind ? 1 : 4] = 1;  // Layer norm, along lines or across them.
    } else {
      axes = {1, 3, 4}, full[4] = kind == 2 ? full[4] : 1;
    }
    Shape kept = full;
    for (const int64_t axis : axes) kept[axis] = 1;
    const Shape sizes{below(2) ? full[0] : 1, 1, full[2], full[3], 1};
    const bool centres = below(4), has_other = below(2), is_silu = below(2);
    Tensor x = input(narrow(), full), dy = input(narrow(), full), other = input(narrow(), full),
           scale = input(kFloat, sizes), bias = input(kFloat, sizes);
    const auto stat = broadcast(full, kept), weight = broadcast(full, sizes);
    const double count = size_of(full) / size_of(kept), epsilon = 0.5;

    Values mean(size_of(kept)), variance = mean, plain = mean, with_unit = mean;
    Values y(x.size()), dx = y, dscale(scale.size()), dbias = dscale;
    const auto for_all = [&](const auto& f) {
      for (int64_t i = 0; i < x.size(); ++i) f(i, stat[i], weight[i]);
    };
    const auto rstd = [&](int64_t s) { return 1 / std::sqrt(variance[s].real() + epsilon); };
    for_all([&](auto i, auto s, auto) { mean[s] += centres ? x[i] / count : 0; });
    for_all([&](auto i, auto s, auto) { variance[s] += std::norm(x[i] - mean[s]) / count; });
    for_all([&](auto i, auto s, auto w) {
      const Number unit = (x[i] - mean[s]) * rstd(s);
      const double z = (unit * scale[w] + bias[w] + (has_other && !backward ? other[i] : 0)).real(),
                   open = is_silu ? 1 / (1 + std::exp(-z)) : 1;
      const Number g = dy[i] * open * (1 + z * (1 - open));
      y[i] = z * open, dx[i] = g * scale[w], dscale[w] += g * unit, dbias[w] += g;
      plain[s] += centres ? dx[i] / count : 0, with_unit[s] += dx[i] * unit / count;
    });
    for_all([&](auto i, auto s, auto) {
      dx[i] = (dx[i] - plain[s] - (x[i] - mean[s]) * rstd(s) * with_unit[s]) * rstd(s) +
              (has_other ? other[i] : 0);
    });

    Trial trial;
    trial.kernel = backward ? "norm_grad_v1" : "norm_v1";
    trial.attributes = {axes, {centres}, {2 * is_silu}}, trial.reals = {epsilon};
    trial.slack = 64 * (backward ? 1 + x.size() / scale.size() : 1);
    if (backward) {
      trial.operands.push_back(std::move(dy));
      for (const Values* values : {&mean, &variance})
        trial.operands.push_back(holding(kept, *values));
    }
    for (Tensor* operand : {&x, &scale, &bias}) trial.operands.push_back(std::move(*operand));
    if (has_other) trial.operands.push_back(std::move(other));
    expect(trial, narrow(), full, backward ? dx : y);
    expect(trial, kFloat, backward ? sizes : kept, backward ? dscale : mean);
    expect(trial, kFloat, backward ? sizes : kept, backward ? dbias : variance);
    return trial;
  }

  Trial exp_sums(bool backward) {
    const Shape full = shape(2), rows{full[0], 1};
    const bool has_labels = below(3), has_classes = has_labels && below(2);
    Tensor x = input(narrow(), full), labels = input(narrow(), full),
           classes({DType::kS32, 4}, rows), first = input(kFloat, rows),
           second = input(kFloat, rows);
    Values maxima(full[0], -INFINITY), sums(full[0]), labelled = sums, weights = sums, dx(x.size());
    for (int64_t row = 0; row < full[0]; ++row) {
      const int64_t start = row * full[1], chosen = below(full[1] + 2) - 1;
      classes.set<int32_t>(row, chosen);
      for (int64_t i = start; i < start + full[1]; ++i)
        maxima[row] = std::max(maxima[row].real(), x[i].real());
      for (int64_t i = start; i < start + full[1]; ++i) {
        const Number label = has_classes ? i - start == chosen : has_labels ? labels[i].real() : 0;
        const Number shifted = x[i] - maxima[row];
        sums[row] += std::exp(shifted), labelled[row] += label * shifted, weights[row] += label;
        dx[i] = first[row] * std::exp(shifted) + second[row] * label;
      }
    }
    Trial trial;
    trial.kernel = backward ? "exp_sums_grad_v1" : "exp_sums_v1", trial.slack = 8;
    if (backward) {
      trial.operands.push_back(std::move(first));
      if (has_labels) trial.operands.push_back(std::move(second));
      trial.operands.push_back(holding(rows, maxima));
      expect(trial, narrow(), full, dx);
    } else {
      trial.slack = full[1];
      for (const Values* values : {&sums, &labelled, &weights, &maxima}) {
        if (has_labels || values == &sums || values == &maxima)
          expect(trial, kFloat, rows, *values);
      }
    }
    trial.operands.push_back(std::move(x));
    if (has_labels) trial.operands.push_back(std::move(has_classes ? classes : labels));
    return trial;
  }

  // On (heads, tokens, sharers, features or keys).
  Trial attention(bool backward) {
    const int64_t longest = budget_ > 20000 ? 600 : budget_ > 1500 ? 200 : 40;
    const int64_t heads = 1 + below(2), sharers = 1 + below(2),
                  queries = 1 + below(below(4) ? longest : 4), keys = 1 + below(longest),
                  depth = 1 + below(20), width = 1 + below(70);
    const Shape of_q{heads, queries, sharers, depth}, of_k{heads, keys, 1, depth},
        of_v{heads, keys, 1, width}, of_out{heads, queries, sharers, width},
        of_scores{heads, queries, sharers, keys}, of_statistics{heads, queries, sharers, 2};
    const Shape window{below(2) ? keys + queries : below(keys), below(2) ? keys : below(9) - 4};
    const bool has_bias = below(2), has_keep = below(2);
    const double scale = 0.125, fill = -1e9, boost = has_keep ? 2 : 1;

    Trial trial;
    std::vector<Tensor> inputs;
    for (const Shape* sizes : {&of_q, &of_k, &of_v}) inputs.push_back(input(narrow(), *sizes));
    if (has_bias) inputs.push_back(input(narrow(), broadcastable(of_scores)));
    for (int64_t count = has_keep + below(4); count > 0; --count) {
      Tensor& mask = inputs.emplace_back(kBoolean, broadcastable(of_scores));
      const int64_t run = 1 + below(1 << below(10));
      for (int64_t i = 0, on = 0; i < mask.size(); ++i)
        mask.data()[i] = on = i % run ? on : below(4) > 0;
    }
    std::vector<std::vector<int64_t>> places;
    for (size_t i = 3; i < inputs.size(); ++i)
      places.push_back(broadcast(of_scores, inputs[i].shape));
    const Tensor &q = inputs[0], &k = inputs[1], &v = inputs[2];
    Tensor dout = input(narrow(), of_out);

    Values out(dout.size()), statistics, dq(q.size()), dk(k.size()), dv(v.size()), dscores;
    for (int64_t row = 0; row < heads * queries * sharers; ++row) {
      const int64_t t = row / sharers % queries, first = row / sharers / queries * keys;
      const auto is_on = [&](size_t i, int64_t s) {
        return inputs[i].data()[places[i - 3][row * keys + s]] != 0;
      };
      std::vector<double> weights(keys), seen(keys), dweights(keys);
      for (int64_t s = 0; s < keys; ++s) {
        seen[s] = t - window[0] <= s && s <= t + window[1];
        for (size_t i = 3 + has_bias + has_keep; i < inputs.size(); ++i) seen[s] *= is_on(i, s);
        Number score = has_bias ? inputs[3][places[0][row * keys + s]] : 0;
        for (int64_t d = 0; d < depth; ++d)
          score += scale * q[row * depth + d] * k[(first + s) * depth + d];
        weights[s] = seen[s] ? score.real() : fill;
      }
      const double greatest = std::ranges::max(weights);
      double sum = 0, mean = 0;
      for (double& weight : weights) sum += weight = std::exp(weight - greatest);
      statistics.insert(statistics.end(), {greatest, sum});
      for (int64_t s = 0; s < keys; ++s) {
        const double factor = !has_keep || is_on(3 + has_bias, s) ? boost : 0;
        weights[s] /= sum;
        for (int64_t d = 0, at = (first + s) * width; d < width; ++d, ++at) {
          out[row * width + d] += weights[s] * factor * v[at];
          dv[at] += weights[s] * factor * dout[row * width + d];
          dweights[s] += factor * (v[at] * dout[row * width + d]).real();
        }
        mean += weights[s] * dweights[s];
      }
      for (int64_t s = 0; s < keys; ++s) {
        const Number dscore = dscores.emplace_back(seen[s] * weights[s] * (dweights[s] - mean));
        for (int64_t d = 0, at = (first + s) * depth; d < depth; ++d, ++at) {
          dq[row * depth + d] += scale * dscore * k[at];
          dk[at] += scale * dscore * q[row * depth + d];
        }
      }
    }

    trial.kernel = backward ? "attention_grad_v1" : "attention_v1";
    trial.attributes = {{1}, window, {has_bias}, {has_keep}}, trial.reals = {scale, fill, boost};
    trial.slack = backward ? 64 * (width + queries) : 64 + keys;
    if (backward) {
      trial.operands.push_back(std::move(dout));
      trial.operands.push_back(holding(of_out, out));
      trial.operands.push_back(holding(of_statistics, statistics));
      expect(trial, kFloat, of_q, dq), expect(trial, kFloat, of_k, dk),
          expect(trial, kFloat, of_v, dv);
      if (below(2)) expect(trial, kFloat, of_scores, dscores);
    } else {
      expect(trial, narrow(), of_out, out), expect(trial, kFloat, of_statistics, statistics);
    }
    for (Tensor& operand : inputs) trial.operands.push_back(std::move(operand));
    return trial;
  }
};

}  // namespace jaxgrad::fuzz

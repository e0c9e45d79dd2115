// Loads one library built from cuda/solve, and compares its `solve` with plain double loops.
//
//   check cross_entropy|softmax|moments LIBRARY
#include <cuda_runtime.h>
#include <dlfcn.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <random>
#include <string>
#include <vector>

namespace {

using Floats = std::vector<float>;
using Doubles = std::vector<double>;

std::string current_case;
int cases = 0, failures = 0;
std::mt19937 generator(0);

void begin(const std::string& name) {
    current_case = name;
    ++cases;
}

void fail(const std::string& what) {
    if (++failures <= 8) std::printf("%s: %s\n", current_case.c_str(), what.c_str());
}

// A CUDA error spoils the context, so nothing after it would mean anything.
void must(cudaError_t status) {
    if (status == cudaSuccess) return;
    std::printf("%s: %s\n", current_case.c_str(), cudaGetErrorString(status));
    std::exit(1);
}

template <class T> bool same_bits(const std::vector<T>& a, const std::vector<T>& b) {
    return std::memcmp(a.data(), b.data(), a.size() * sizeof(T)) == 0;
}

// Device memory that starts `shift` elements past an aligned address, with a guard on each side.
// A guard is all ones, which is NaN as a float and −1 as a class id.
template <class T> class Buffer {
  public:
    Buffer(const std::vector<T>& values, int shift) : start(GUARD + shift), held(start + values.size() + GUARD) {
        std::memset(held.data(), 0xff, bytes());
        std::copy(values.begin(), values.end(), held.begin() + start);
        must(cudaMalloc(&memory, bytes()));
        must(cudaMemcpy(memory, held.data(), bytes(), cudaMemcpyHostToDevice));
    }
    Buffer(const Buffer&) = delete;
    ~Buffer() { cudaFree(memory); }

    T* pointer() const { return memory + start; }

    void check_unchanged() const {
        if (!same_bits(download(), held)) fail("an input changed");
    }

    std::vector<T> output() const {
        std::vector<T> all = download(), values(all.begin() + start, all.end() - GUARD);
        std::copy(held.begin() + start, held.end() - GUARD, all.begin() + start);
        if (!same_bits(all, held)) fail("memory beside an output changed");
        return values;
    }

  private:
    static constexpr size_t GUARD = 64;

    size_t bytes() const { return held.size() * sizeof(T); }

    std::vector<T> download() const {
        std::vector<T> all(held.size());
        must(cudaMemcpy(all.data(), memory, bytes(), cudaMemcpyDeviceToHost));
        return all;
    }

    size_t start;
    std::vector<T> held;
    T* memory = nullptr;
};

// Calls `solve` twice, on outputs that hold different garbage, and demands the same bits.
Floats solved(size_t len, int shift, const std::function<void(float*)>& solve) {
    std::vector<Floats> results;
    for (float garbage : {NAN, 1e30f}) {
        Buffer<float> out(Floats(len, garbage), shift);
        must(cudaDeviceSynchronize());
        solve(out.pointer());
        if (cudaStreamQuery(nullptr) == cudaErrorNotReady) fail("it returned before the GPU was done");
        results.push_back(out.output());
    }
    if (!same_bits(results[0], results[1])) fail("a second call gave other bits");
    return results[0];
}

void compare(const char* name, const Floats& got, const Doubles& want, double relative, double absolute) {
    for (size_t i = 0; i < got.size(); ++i) {
        if (got[i] == want[i] || std::abs(got[i] - want[i]) <= relative * std::abs(want[i]) + absolute) continue;
        char line[128];
        std::snprintf(line, sizeof line, "%s[%zu] is %.9g, want %.9g", name, i, got[i], want[i]);
        return fail(line);
    }
}

Floats uniform(size_t len, float centre, float radius) {
    std::uniform_real_distribution<float> unit(-1, 1);
    Floats values(len);
    for (float& value : values) value = centre + radius * unit(generator);
    return values;
}

double log_sum_exp(const float* x, size_t len) {
    double max = *std::max_element(x, x + len), sum = 0;
    for (size_t i = 0; i < len; ++i) sum += std::exp(x[i] - max);
    return max + std::log(sum);
}

// Calls `check` on vectors of many lengths and levels, at every alignment.
void for_many_vectors(const std::function<void(const Floats&, int shift)>& check) {
    int turn = 0;
    for (size_t len : {1, 2, 3, 5, 31, 32, 33, 255, 1000, 1024, 4097, 65536, 100003, 500000, 4999999, 5000000}) {
        for (float centre : {0.f, -200.f, 1e4f}) {
            int shift = turn++ % 4;
            begin("N=" + std::to_string(len) + " near " + std::to_string(int(centre)) + " +" + std::to_string(shift));
            check(uniform(len, centre, centre == 0 ? 10 : 2), shift);
        }
    }
}

void check_cross_entropy(void* symbol) {
    auto solve = reinterpret_cast<void (*)(const float*, const int*, float*, int, int)>(symbol);
    auto loss = [&](const Floats& x, const std::vector<int>& ids, int shift) {
        Buffer<float> logits(x, shift);
        Buffer<int> targets(ids, shift);
        int rows = ids.size(), classes = x.size() / rows;
        Floats got = solved(1, shift, [&](float* out) { solve(logits.pointer(), targets.pointer(), out, rows, classes); });
        logits.check_unchanged();
        targets.check_unchanged();
        return got;
    };
    begin("known answers");
    compare("loss", loss({1, 2, 3, 3, 2, 1}, {2, 0}, 0), {0.407606}, 1e-5, 0);
    compare("loss", loss({10, 0, 0, 0}, {0}, 0), {0.000136191}, 1e-5, 0);
    compare("loss", loss({0, -INFINITY, 0}, {2}, 0), {std::log(2)}, 1e-5, 0);

    std::vector<std::pair<size_t, size_t>> shapes = {{4096, 4096}, {100003, 10}, {3, 151936}};
    for (size_t rows : {1, 2, 7, 333, 4096})
        for (size_t classes : {1, 2, 7, 64, 333, 1025, 4095}) shapes.push_back({rows, classes});
    int turn = 0;
    for (auto [rows, classes] : shapes) {
        int shift = turn % 4, centre = turn++ % 3 * -200;
        begin(std::to_string(rows) + "x" + std::to_string(classes) + " near " + std::to_string(centre) + " +" + std::to_string(shift));
        Floats x = uniform(rows * classes, centre, 10);
        std::vector<int> ids(rows);
        double sum = 0;
        for (size_t row = 0; row < rows; ++row) {
            ids[row] = generator() % classes;
            sum += log_sum_exp(&x[row * classes], classes) - x[row * classes + ids[row]];
        }
        compare("loss", loss(x, ids, shift), {sum / rows}, 1e-5, 1e-6);
    }
}

void check_softmax(void* symbol) {
    auto solve = reinterpret_cast<void (*)(const float*, float*, int)>(symbol);
    // The output's alignment differs from the input's at the odd shifts.
    auto softmax = [&](const Floats& x, int shift) {
        Buffer<float> input(x, shift);
        Floats got = solved(x.size(), shift * 3 % 4, [&](float* out) { solve(input.pointer(), out, x.size()); });
        input.check_unchanged();
        return got;
    };
    begin("known answers");
    compare("output", softmax({1, 2, 3}, 0), {0.090031, 0.244728, 0.665241}, 0, 1e-6);
    compare("output", softmax({1, -2, 3, -4}, 0), {0.118405, 0.005895, 0.874902, 0.000798}, 0, 1e-6);
    compare("output", softmax({-300001, -300000}, 0), {0.268941, 0.731059}, 0, 1e-6);

    auto check = [&](const Floats& x, int shift) {
        double total = log_sum_exp(x.data(), x.size());
        Doubles want;
        for (float value : x) want.push_back(std::exp(value - total));
        // The crate's absolute 1e-9 would hide much of an error in five million probabilities.
        compare("output", softmax(x, shift), want, 1e-5, 0);
    };
    for_many_vectors(check);
    begin("four zeros among -inf");
    Floats sparse(1000003, -INFINITY);
    sparse[5] = sparse[333334] = sparse[500002] = sparse.back() = 0;
    check(sparse, 1);
}

void check_moments(void* symbol) {
    auto solve = reinterpret_cast<void (*)(const float*, float*, float*, int)>(symbol);
    auto check = [&](const Floats& x, int shift) {
        double sum = 0, squares = 0;
        for (float value : x) sum += value;
        double mean = sum / x.size();
        for (float value : x) squares += (value - mean) * (value - mean);
        double variance = squares / x.size();

        // The variance lies first, so that no order of the two pointers is taken for granted.
        Buffer<float> input(x, shift);
        Floats got = solved(2, shift, [&](float* out) { solve(input.pointer(), out + 1, out, x.size()); });
        input.check_unchanged();
        compare("mean", {got[1]}, {mean}, 1e-6, 1e-5 * std::sqrt(variance));
        compare("variance", {got[0]}, {variance}, 1e-4, 0);
    };
    for_many_vectors(check);
    begin("small and constant data");
    check({1, 2, 3, 4, 5}, 0);
    check({2, 2, 2, 2}, 0);
    check(Floats(5000000, 0.1f), 1);
    begin("squares whose sum overflows");
    check(uniform(1000000, 0, 1e18f), 0);
}

}  // namespace

int main(int argc, char** argv) {
    std::string name = argc == 3 ? argv[1] : "";
    auto check = name == "cross_entropy" ? check_cross_entropy
                 : name == "softmax"     ? check_softmax
                 : name == "moments"     ? check_moments
                                         : nullptr;
    if (!check) {
        std::fprintf(stderr, "usage: check cross_entropy|softmax|moments LIBRARY\n");
        return 2;
    }
    void* library = dlopen(argv[2], RTLD_NOW);
    void* solve = library ? dlsym(library, "solve") : nullptr;
    if (!solve) {
        std::fprintf(stderr, "%s\n", dlerror());
        return 2;
    }
    check(solve);
    std::printf("%s: %d cases, %d failures\n", name.c_str(), cases, failures);
    return failures > 0;
}

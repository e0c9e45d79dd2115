// One kernel as a shared library. The host defines KERNEL as its name, and ARGUMENTS as the
// attributes of its parameters, so that each gets what Metal would give it.

#include "kernels.metal"

#undef threadgroup

namespace {

template <class Parameter> struct Argument {
    static Parameter from(Parameter value) { return value; }
};

template <class T> struct Argument<T*> {
    static T* from(void* memory) { return static_cast<T*>(memory); }
};

template <class T> struct Argument<T&> {
    static T& from(void* memory) { return *static_cast<T*>(memory); }
};

template <class... Parameters, class... Values> void call(void (&function)(Parameters...), Values... values) {
    function(Argument<Parameters>::from(values)...);
}

void thread_main() {
    using namespace emulator;
    const uint3 threadgroup_position_in_grid = {group(0), group(1), group(2)};
    const uint3 threadgroups_per_grid = {groups(0), groups(1), groups(2)};
    const uint3 threads_per_threadgroup = {threads(), 1, 1};
    const uint simdgroup_index_in_threadgroup = thread_index() / 32;
    const uint thread_index_in_simdgroup = thread_index() % 32;
    call(::KERNEL, ARGUMENTS);
}

}  // namespace

extern "C" [[gnu::visibility("default")]] void dispatch(emulator::Command* command) {
    emulator::run(*command, thread_main);
}

// Runs a kernel with one fiber a thread, and checks each of its loads and stores.
//
// A SIMD-group runs alone until it comes to a barrier, so the others lag as far as they ever could.

#include "machine.h"

#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <xmmintrin.h>

// Saves the stack pointer to `from`, and carries on where the stack `to` left off.
extern "C" void emulator_switch(void** from, void* to);
asm(R"(
    .text
    .hidden emulator_switch
emulator_switch:
    push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
    mov %rsp, (%rdi)
    mov %rsi, %rsp
    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
    pop %rax
    jmp *%rax
)");

namespace emulator {
namespace {

constexpr unsigned SIMD_WIDTH = 32, MOST_THREADS = 1024, MOST_SHARED_BYTES = 32768;
constexpr int SAVED_REGISTERS = 6;
constexpr unsigned FLUSH_DENORMALS = 0x8040;

enum class Wait { Nothing, Simd, Barrier, Ended };

struct Fiber {
    char* stack;
    void* resume;
    Wait wait;
    int line;
    // What it offers to a SIMD function. There are two, since a lane may be one call ahead of another.
    unsigned offered[2], calls;
};

// Who has used a word of threadgroup memory. An epoch is the time between two barriers that order it.
struct Use {
    static constexpr unsigned short SEVERAL = 0xffff;

    unsigned write_epoch, read_epoch, atomic_epoch;
    unsigned short writer, reader;
};

struct Machine {
    Command* command;
    void (*thread_main)();
    void* scheduler;
    Fiber* running;
    unsigned group[3];
    unsigned epoch;
    bool fenced;
    uint64_t random;
    int buffer_count;
    Buffer buffers[BUFFERS];
    Fiber fibers[MOST_THREADS];
    Use uses[MOST_SHARED_BYTES / 4];
    alignas(16) char shared[MOST_SHARED_BYTES];
};

thread_local Machine* machine;

// The numbers below `count`: upwards, downwards, or in strides, from any start.
struct Order {
    unsigned long count, start, stride;

    explicit Order(unsigned long count) : count(count) {
        machine->random = machine->random * 6364136223846793005u + 1442695040888963407u;
        const unsigned bits = machine->random >> 32;
        const unsigned long strides[] = {1, count - 1, count % 7 != 0 ? 7ul : 1ul};
        stride = strides[bits % 3];
        start = bits / 3 % count;
    }

    unsigned long next() {
        for (start += stride; start >= count;) start -= count;
        return start;
    }
};

template <class... Details> bool fail(const char* format, Details... details) {
    snprintf(machine->command->fault, sizeof machine->command->fault, format, details...);
    return false;
}

void wait_for(Wait wait, int line) {
    Fiber& fiber = *machine->running;
    fiber.wait = wait;
    fiber.line = line;
    emulator_switch(&fiber.resume, machine->scheduler);
}

// Stops the running thread for good.
void fault(const char* what) {
    fail("%s, in thread %u of threadgroup %u, %u, %u", what, thread_index(), group(0), group(1), group(2));
    wait_for(Wait::Ended, 0);
}

void fiber_main() {
    machine->thread_main();
    wait_for(Wait::Ended, 0);
}

void reset(Fiber& fiber, unsigned index) {
    const unsigned long bytes = machine->command->stack_bytes;
    fiber = {machine->command->stacks + index * bytes, nullptr, Wait::Nothing, 0, {}, 0};
    // As if `fiber_main` had just been called, with the alignment that that gives.
    void** const top = reinterpret_cast<void**>(reinterpret_cast<uintptr_t>(fiber.stack + bytes) & ~uintptr_t(15));
    top[-2] = reinterpret_cast<void*>(fiber_main);
    fiber.resume = top - 2 - SAVED_REGISTERS;
}

// Until all of its lanes have ended or wait at a barrier.
bool run_simd_group(Fiber* lanes) {
    const Order first = Order(SIMD_WIDTH);
    for (;;) {
        Order order = first;
        for (unsigned n = 0; n < SIMD_WIDTH; ++n) {
            Fiber& fiber = lanes[order.next()];
            machine->running = &fiber;
            emulator_switch(&machine->scheduler, fiber.resume);
            if (machine->command->fault[0] != 0) return false;
        }
        for (unsigned lane = 1; lane < SIMD_WIDTH; ++lane) {
            if (lanes[lane].wait == lanes[0].wait && lanes[lane].line == lanes[0].line) continue;
            return fail("lanes of a SIMD-group wait at lines %d and %d", lanes[0].line, lanes[lane].line);
        }
        if (lanes[0].wait != Wait::Simd) return true;
    }
}

bool run_threadgroup() {
    const Command& command = *machine->command;
    const unsigned simd_groups = command.threads / SIMD_WIDTH;
    Fiber* const fibers = machine->fibers;
    for (unsigned index = 0; index < command.threads; ++index) reset(fibers[index], index);
    // NaN as a float.
    memset(machine->shared, 0xff, command.shared_bytes);
    memset(machine->uses, 0, command.shared_bytes / 4 * sizeof(Use));
    machine->epoch = 1;

    for (;;) {
        machine->fenced = true;
        Order order(simd_groups);
        for (unsigned n = 0; n < simd_groups; ++n) {
            if (!run_simd_group(fibers + order.next() * SIMD_WIDTH)) return false;
        }
        for (unsigned index = 0; index < command.threads; index += SIMD_WIDTH) {
            if (fibers[index].line == fibers[0].line) continue;
            return fail("threads of a threadgroup wait at lines %d and %d", fibers[0].line, fibers[index].line);
        }
        if (fibers[0].wait == Wait::Ended) return true;
        if (machine->fenced) ++machine->epoch;
    }
}

enum class Access { Read, Write, Atomic };

void check_shared(Use& use, Access access) {
    const unsigned epoch = machine->epoch;
    const unsigned short me = thread_index();
    const bool others_read = use.read_epoch == epoch && use.reader != me;
    if ((use.write_epoch == epoch && use.writer != me) || (access != Access::Read && others_read) ||
        (access != Access::Atomic && use.atomic_epoch == epoch)) {
        fault("a race in threadgroup memory");
    }
    if (access != Access::Write && use.write_epoch == 0) fault("a read of threadgroup memory that nobody has written");
    if (access == Access::Write) {
        use.write_epoch = epoch;
        use.writer = me;
    } else if (access == Access::Read) {
        use.read_epoch = epoch;
        use.reader = others_read ? Use::SEVERAL : me;
    } else {
        use.atomic_epoch = epoch;
    }
}

bool lies_in(const char* address, unsigned long size, const char* data, unsigned long bytes) {
    const uintptr_t offset = reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(data);
    return offset < bytes && offset + size <= bytes;
}

[[gnu::noinline]] void check_memory(const char* address, unsigned long size, Access access) {
    const bool write = access != Access::Read;
    if ((reinterpret_cast<uintptr_t>(address) & (size - 1)) != 0) fault("a misaligned access");
    for (int index = 0; index < machine->buffer_count; ++index) {
        const Buffer& buffer = machine->buffers[index];
        if (lies_in(address, size, buffer.data, buffer.bytes) && (buffer.writable || !write)) return;
    }
    if (!lies_in(address, size, machine->shared, machine->command->shared_bytes)) {
        fault(write ? "a write outside the outputs" : "a read outside the buffers");
    }
    for (unsigned long at = 0; at < size; at += 4) check_shared(machine->uses[(address + at - machine->shared) / 4], access);
}

void check(const char* address, unsigned long size, Access access) {
    if (!lies_in(address, size, machine->running->stack, machine->command->stack_bytes)) check_memory(address, size, access);
}

// The word that each lane of the running thread's SIMD-group has offered to this call.
struct Offers {
    const Fiber* lanes;
    unsigned turn;

    Offers(unsigned word, int line) : lanes(machine->running - thread_index() % SIMD_WIDTH), turn(machine->running->calls++ % 2) {
        machine->running->offered[turn] = word;
        wait_for(Wait::Simd, line);
    }

    unsigned operator[](unsigned lane) const { return lanes[lane].offered[turn]; }
};

// Off by up to `ulps`, always alike for one argument. Powers of two, zeros and what is not finite stay.
float blur(float exact, float argument, int ulps) {
    const unsigned bits = __builtin_bit_cast(unsigned, exact);
    if ((bits & 0x7fffff) == 0 || isnan(exact)) return exact;
    const unsigned hash = __builtin_bit_cast(unsigned, argument) * 2654435761u >> 16;
    return __builtin_bit_cast(float, bits + hash % (2 * ulps + 1) - ulps);
}

}  // namespace

void run(Command& command, void (*thread_main)()) {
    Machine state;
    machine = &state;
    state.command = &command;
    state.thread_main = thread_main;
    state.random = command.seed;
    state.buffer_count = 0;
    // Backwards, which puts the structs first. They are read most often.
    for (int index = BUFFERS - 1; index >= 0; --index) {
        if (command.buffers[index].bytes > 0) state.buffers[state.buffer_count++] = command.buffers[index];
    }
    const unsigned long width = command.groups[0], height = command.groups[1], count = width * height * command.groups[2];
    if (count == 0 || command.threads == 0 || command.threads % SIMD_WIDTH != 0 || command.threads > MOST_THREADS) {
        fail("%lu threadgroups of %u threads", count, command.threads);
        return;
    }
    if (command.shared_bytes % 16 != 0 || command.shared_bytes > MOST_SHARED_BYTES) {
        fail("%lu bytes of threadgroup memory", command.shared_bytes);
        return;
    }

    const unsigned control = _mm_getcsr();
    _mm_setcsr(control | FLUSH_DENORMALS);
    Order order(count);
    for (unsigned long n = 0; n < count; ++n) {
        const unsigned long index = order.next();
        state.group[0] = index % width;
        state.group[1] = index / width % height;
        state.group[2] = index / width / height;
        if (!run_threadgroup()) break;
    }
    _mm_setcsr(control);
}

void* buffer(int index) { return machine->command->buffers[index].data; }
void* threadgroup(int index) { return index == 0 ? machine->shared : nullptr; }
unsigned group(int dim) { return machine->group[dim]; }
unsigned groups(int dim) { return machine->command->groups[dim]; }
unsigned threads() { return machine->command->threads; }
unsigned thread_index() { return machine->running - machine->fibers; }

void barrier(bool orders_threadgroup_memory, int line) {
    machine->fenced &= orders_threadgroup_memory;
    wait_for(Wait::Barrier, line);
}

unsigned shuffle(unsigned word, unsigned lane, int line) {
    if (lane >= SIMD_WIDTH) fault("a shuffle from outside the SIMD-group");
    return Offers(word, line)[lane];
}

float largest(float value, int line) {
    if (isnan(value)) fault("NaN in simd_max, of which the specification says nothing");
    const Offers offers(__builtin_bit_cast(unsigned, value), line);
    for (unsigned lane = 0; lane < SIMD_WIDTH; ++lane) value = fmaxf(value, __builtin_bit_cast(float, offers[lane]));
    return value;
}

unsigned atomic(const volatile void* word, unsigned operand, unsigned (*update)(unsigned, unsigned)) {
    unsigned* const plain = static_cast<unsigned*>(const_cast<void*>(word));
    check_memory(reinterpret_cast<char*>(plain), sizeof *plain, Access::Atomic);
    const unsigned value = *plain;
    *plain = update(value, operand);
    return value;
}

// One unit less than the specification's bound, which leaves room for the C library's own error.
float rough_exp2(float x) { return x < -126 ? 0 : blur(exp2f(x), x, 3); }
float rough_log(float x) { return blur(logf(x), x, 3); }
float rough_tanh(float x) { return blur(float(tanh(double(x))), x, 4); }

}  // namespace emulator

// What -fsanitize-coverage=trace-loads,trace-stores has the kernels call.
#define CHECK_ACCESSES(size)                                                                              \
    extern "C" void __sanitizer_cov_load##size(const char* address) { emulator::check(address, size, emulator::Access::Read); } \
    extern "C" void __sanitizer_cov_store##size(const char* address) { emulator::check(address, size, emulator::Access::Write); }

CHECK_ACCESSES(1)
CHECK_ACCESSES(2)
CHECK_ACCESSES(4)
CHECK_ACCESSES(8)
CHECK_ACCESSES(16)

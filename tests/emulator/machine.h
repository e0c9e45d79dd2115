// A GPU of fibers: what a running thread can ask of it, and how the host starts it.
#pragma once

namespace emulator {

constexpr int BUFFERS = 31;

// src/testing/emulator/mod.rs is the other side of these two.
struct Buffer {
    char* data;
    unsigned long bytes;
    bool writable;
};

struct Command {
    Buffer buffers[BUFFERS];
    unsigned long shared_bytes;
    unsigned groups[3];
    unsigned threads;
    // Picks the order in which threadgroups, SIMD-groups and lanes run.
    unsigned long seed;
    char* stacks;
    unsigned long stack_bytes;
    // Empty unless the kernel did something that Metal leaves undefined.
    char fault[256];
};

void run(Command& command, void (*thread_main)());

void* buffer(int index);
void* threadgroup(int index);
unsigned group(int dim);
unsigned groups(int dim);
unsigned threads();
unsigned thread_index();

// Each waits for the other threads, which must come to the same `line`.
void barrier(bool orders_threadgroup_memory, int line);
unsigned shuffle(unsigned word, unsigned lane, int line);
float largest(float value, int line);

// Checks an atomic access, and gives the word's value before `update` replaced it.
unsigned atomic(const volatile void* word, unsigned operand, unsigned (*update)(unsigned value, unsigned operand));

// As far from the truth as Metal's specification lets its precise functions be.
float rough_exp2(float x);
float rough_log(float x);
float rough_tanh(float x);

}  // namespace emulator

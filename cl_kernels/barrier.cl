// The barrier across the work-groups of a persistent launch (see persistent.cl).
//
// One counter in the arena counts all arrivals since the launch began.
//
// OpenCL does not promise that work-groups run at the same time. This is for NVIDIA's GPUs, with no
// more work-groups than the device has units. Even there another client could hold some, so a wait
// gives up after PATIENCE polls. It marks the counter, and from then on every routine returns at its
// `AWAIT`, so that none runs on incomplete operands. The host then launches each phase separately.

#define STALLED 0x80000000u
#define POLLER 32  // not in the warp that arrives, which waits for the work-group's stores

// A slot in the table of a persistent launch.
typedef union { uint2 words; global char* address; } Slot;

// A work-group's side of the barrier. Only its POLLER writes it, and the others read only `failed`.
typedef struct {
    global uint* counter;
    global uint* stalled;  // the flag that the host reads
    uint goal, pending, failed;
    uint opened;  // the clock when this phase's first wait ended, or 0
    uint began;   // the same for the phase before
} Gate;

#if PTX
INLINE uint observe(global uint* word) {
    uint value;
    __asm__ volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(word) : "memory");
    return value;
}
INLINE void arrive(global uint* word) {
    __asm__ volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(word) : "memory");
}
INLINE uint cycles(void) {
    uint now;
    __asm__ volatile("mov.u32 %0, %%clock;" : "=r"(now));
    return now;
}
// These read their register again, so that nothing computed from it is kept across a routine.
INLINE uint thread_anew(void) {
    uint id;
    __asm__ volatile("mov.u32 %0, %%tid.x;" : "=r"(id));
    return id;
}
INLINE uint group_anew(void) {
    uint id;
    __asm__ volatile("mov.u32 %0, %%ctaid.x;" : "=r"(id));
    return id;
}
#else  // for tests, with one work-group
#define thread_anew() THREAD
#define group_anew() get_group_id(0)
#define observe(word) atomic_or(word, 0)
#define arrive atomic_inc
#define cycles() 0
#endif

// Returns whether the last phase is complete, rather than some work-group having given up.
INLINE bool await(local Gate* gate) {
    if (THREAD == POLLER) {
        const bool is_first = !gate->opened;
        if (gate->pending) {
            global uint* counter = gate->counter;
            const uint goal = gate->goal;
            uint seen, polls = 0;
            while ((seen = observe(counter)) < goal) {
                if (++polls < PATIENCE) continue;
                atomic_or(counter, STALLED);
                *gate->stalled = 1;
            }
            gate->pending = false, gate->failed = seen & STALLED;
        }
        if (is_first) gate->opened = cycles() | 1;
    }
    barrier(CLK_GLOBAL_MEM_FENCE | CLK_LOCAL_MEM_FENCE);
    return !gate->failed;
}

#define GATE_PARAMETER , local Gate* gate
#define AWAIT if (!await(gate)) return;

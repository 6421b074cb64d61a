// Elementwise work, and every kind of data movement.
//
// Tuning parameter:
//
//   REPEATS  vectors per work-item. Their loads overlap, which hides the memory's latency.
//
// The work-item that owns each vector of a work-group, if REPEATS is 2:
//
//   [ 0 ][ 1 ][ 2 ] ... [ 0 ][ 1 ][ 2 ] ...
//   <---- THREADS ----> <---- THREADS ---->
//
// Other parameters, and generated functions:
//
//   ITEMS               the number of vectors in the kernel
//   finish(PASS, item)  computes one vector

ROUTINE void routine(BUFFERS, local void* scratch, int group GATE_PARAMETER) {
    const int first = group * REPEATS * THREADS + THREAD;
    AWAIT
    if (ITEMS % (THREADS * REPEATS) && first >= ITEMS) return;
    // Past the end a work-item repeats its first vector, since a branch would stall the loads.
    Results results[REPEATS];
    UNROLL for (int repeat = 0; repeat < REPEATS; repeat++) {
        const int item = first + repeat * THREADS;
        results[repeat] = finish(PASS, ITEMS % (THREADS * REPEATS) && item >= ITEMS ? first : item);
    }
    UNROLL for (int repeat = 0; repeat < REPEATS; repeat++) store(results[repeat]);
}

// Copies between an arena and the pinned memory that mirrors it, given that memory's host address.
//
// The driver's own transfers run on another engine, and passing work between engines takes longer
// than copying a picture does. `start` and `end` count vectors of 16 bytes.

kernel void send(global uint4* arena, ulong host, uint start, uint end) {
    const uint at = start + get_global_id(0);
    if (at < end) arena[at] = ((volatile global uint4*)host)[at];
}

kernel void fetch(global const uint4* arena, ulong host, uint start, uint end) {
    const uint at = start + get_global_id(0);
    if (at < end) ((global uint4*)host)[at] = arena[at];
}

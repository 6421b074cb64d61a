// Norms, softmax and quantization, where a row fits the registers of the work-items that share it.
//
// Unlike rows.cl, this reads a row once, and starts every load before the first reduction. The host
// generates the whole computation as straight-line code, with the reductions of ptx.cl.
//
// Tuning parameter:
//
//   TEAM  work-items that share a row; a power of two
//
// Generated function:
//
//   compute_rows(PASS, scratch, group)

ROUTINE void routine(BUFFERS, local void* scratch, int group GATE_PARAMETER) {
    AWAIT
    compute_rows(PASS, scratch, group);
}

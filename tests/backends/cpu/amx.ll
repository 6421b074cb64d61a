; The AMX instructions in plain IR, so that the rest of their path runs on any processor.
; They trap where the real ones would: on registers that have no shape, or shapes that do not match.

%Unit = type {
  [16 x i8],                ; 0: the palette, and what is reserved
  [16 x i16],               ; 1: each register's bytes to a row
  [16 x i8],                ; 2: its rows
  [8 x [16 x [64 x i8]]]    ; 3: the registers
}

define internal void @amx.ldtilecfg(ptr %unit, ptr %shapes) {
  %all = load <64 x i8>, ptr %shapes, align 1
  store <64 x i8> %all, ptr %unit, align 1
  ret void
}

define internal void @amx.tilerelease(ptr %unit) {
  store <64 x i8> zeroinitializer, ptr %unit, align 1
  ret void
}

define internal void @amx.tilezero(ptr %unit, i8 %register) {
  call i64 @rows(ptr %unit, i8 %register)
  %start = getelementptr %Unit, ptr %unit, i64 0, i32 3, i8 %register
  call void @llvm.memset.p0.i64(ptr %start, i8 0, i64 1024, i1 0)
  ret void
}

define internal void @amx.tileloadd64(ptr %unit, i8 %register, ptr %from, i64 %stride) {
  call void @amx.tilezero(ptr %unit, i8 %register)
  %to = getelementptr %Unit, ptr %unit, i64 0, i32 3, i8 %register
  call void @copy(ptr %unit, i8 %register, ptr %to, i64 64, ptr %from, i64 %stride)
  ret void
}

define internal void @amx.tilestored64(ptr %unit, i8 %register, ptr %to, i64 %stride) {
  %from = getelementptr %Unit, ptr %unit, i64 0, i32 3, i8 %register
  call void @copy(ptr %unit, i8 %register, ptr %to, i64 %stride, ptr %from, i64 64)
  ret void
}

define internal void @amx.tdpbusd(ptr %unit, i8 %c, i8 %a, i8 %b) {
  call void @multiply(ptr %unit, i8 %c, i8 %a, i8 %b, i1 false)
  ret void
}

define internal void @amx.tdpbsud(ptr %unit, i8 %c, i8 %a, i8 %b) {
  call void @multiply(ptr %unit, i8 %c, i8 %a, i8 %b, i1 true)
  ret void
}

; One of x and w is signed, and the other unsigned.
define internal void @multiply(ptr %unit, i8 %c, i8 %a, i8 %b, i1 %x.is_signed) {
entry:
  %c.rows = call i64 @rows(ptr %unit, i8 %c)
  %a.rows = call i64 @rows(ptr %unit, i8 %a)
  %b.rows = call i64 @rows(ptr %unit, i8 %b)
  %c.bytes = call i64 @bytes(ptr %unit, i8 %c)
  %a.bytes = call i64 @bytes(ptr %unit, i8 %a)
  %b.bytes = call i64 @bytes(ptr %unit, i8 %b)
  %depth = shl i64 %b.rows, 2
  call void @same(i64 %c.rows, i64 %a.rows)
  call void @same(i64 %a.bytes, i64 %depth)
  call void @same(i64 %c.bytes, i64 %b.bytes)
  br label %dot
dot:
  %iteration = phi i64 [0, %entry], [%next, %dot]
  %row = lshr i64 %iteration, 4
  %step = and i64 %iteration, 15
  %byte = shl i64 %step, 2
  %x.at = getelementptr %Unit, ptr %unit, i64 0, i32 3, i8 %a, i64 %row, i64 %byte
  %w.at = getelementptr %Unit, ptr %unit, i64 0, i32 3, i8 %b, i64 %step
  %total.at = getelementptr %Unit, ptr %unit, i64 0, i32 3, i8 %c, i64 %row
  %group = load <1 x i32>, ptr %x.at
  %groups = shufflevector <1 x i32> %group, <1 x i32> poison, <16 x i32> zeroinitializer
  %x = bitcast <16 x i32> %groups to <64 x i8>
  %w = load <64 x i8>, ptr %w.at, align 1
  %signed = select i1 %x.is_signed, <64 x i8> %x, <64 x i8> %w
  %unsigned = select i1 %x.is_signed, <64 x i8> %w, <64 x i8> %x
  %signed.wide = sext <64 x i8> %signed to <64 x i32>
  %unsigned.wide = zext <64 x i8> %unsigned to <64 x i32>
  %products = mul <64 x i32> %signed.wide, %unsigned.wide
  %halves = call {<32 x i32>, <32 x i32>} @llvm.vector.deinterleave2.v64i32(<64 x i32> %products)
  %even = extractvalue {<32 x i32>, <32 x i32>} %halves, 0
  %odd = extractvalue {<32 x i32>, <32 x i32>} %halves, 1
  %pairs = add <32 x i32> %even, %odd
  %quarters = call {<16 x i32>, <16 x i32>} @llvm.vector.deinterleave2.v32i32(<32 x i32> %pairs)
  %low = extractvalue {<16 x i32>, <16 x i32>} %quarters, 0
  %high = extractvalue {<16 x i32>, <16 x i32>} %quarters, 1
  %dots = add <16 x i32> %low, %high
  %before = load <16 x i32>, ptr %total.at, align 1
  %after = add <16 x i32> %before, %dots
  store <16 x i32> %after, ptr %total.at, align 1
  %next = add i64 %iteration, 1
  %done = icmp eq i64 %next, 256
  br i1 %done, label %exit, label %dot
exit:
  ret void
}

define internal void @copy(ptr %unit, i8 %register, ptr %to, i64 %to.stride, ptr %from, i64 %from.stride) {
entry:
  %rows = call i64 @rows(ptr %unit, i8 %register)
  %bytes = call i64 @bytes(ptr %unit, i8 %register)
  br label %line
line:
  %row = phi i64 [0, %entry], [%next, %line]
  %target = phi ptr [%to, %entry], [%target.next, %line]
  %source = phi ptr [%from, %entry], [%source.next, %line]
  call void @llvm.memcpy.p0.p0.i64(ptr %target, ptr %source, i64 %bytes, i1 0)
  %target.next = getelementptr i8, ptr %target, i64 %to.stride
  %source.next = getelementptr i8, ptr %source, i64 %from.stride
  %next = add i64 %row, 1
  %done = icmp eq i64 %next, %rows
  br i1 %done, label %exit, label %line
exit:
  ret void
}

define internal i64 @rows(ptr %unit, i8 %register) {
  %palette = load i8, ptr %unit
  %palette.wide = zext i8 %palette to i64
  call void @same(i64 %palette.wide, i64 1)
  %at = getelementptr %Unit, ptr %unit, i64 0, i32 2, i8 %register
  %narrow = load i8, ptr %at
  %rows = zext i8 %narrow to i64
  %last = sub i64 %rows, 1
  %excess = lshr i64 %last, 4
  call void @same(i64 %excess, i64 0)
  ret i64 %rows
}

define internal i64 @bytes(ptr %unit, i8 %register) {
  %at = getelementptr %Unit, ptr %unit, i64 0, i32 1, i8 %register
  %narrow = load i16, ptr %at
  %bytes = zext i16 %narrow to i64
  %last = sub i64 %bytes, 4
  %excess = and i64 %last, -61
  call void @same(i64 %excess, i64 0)
  ret i64 %bytes
}

define internal void @same(i64 %a, i64 %b) {
entry:
  %equal = icmp eq i64 %a, %b
  br i1 %equal, label %exit, label %fault
fault:
  call void @llvm.trap()
  unreachable
exit:
  ret void
}

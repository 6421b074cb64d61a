; The two passes that resample an RGB picture. resampling.py makes their tables.
;
; A weight has 22 fractional bits. None is negative, and those of one result add up to 1, so a
; rounded sum fits a byte. No extent is zero.

; Filters along each row, and packs pixels of four bytes into three. Result `x` takes `groups` times
; four pixels from byte `starts[x]` on, with a weight for each byte. It writes one byte past the end.
define void @across(ptr noalias %to, ptr noalias %from, ptr noalias %starts, ptr noalias %weights,
                    i64 %groups, i64 %rows, i64 %columns, i64 %pitch) nounwind {
entry:
  br label %row
row:
  %y = phi i64 [0, %entry], [%y.next, %row.end]
  %row.to = phi ptr [%to, %entry], [%out.next, %row.end]
  %row.offset = mul i64 %y, %pitch
  %row.from = getelementptr i8, ptr %from, i64 %row.offset
  br label %pixel
pixel:
  %x = phi i64 [0, %row], [%x.next, %pixel.end]
  %out = phi ptr [%row.to, %row], [%out.next, %pixel.end]
  %pixel.weights = phi ptr [%weights, %row], [%weight.next, %pixel.end]
  %start.at = getelementptr i64, ptr %starts, i64 %x
  %start = load i64, ptr %start.at
  %pixel.from = getelementptr i8, ptr %row.from, i64 %start
  br label %group
group:
  %left = phi i64 [%groups, %pixel], [%left.next, %group]
  %in = phi ptr [%pixel.from, %pixel], [%in.next, %group]
  %weight.at = phi ptr [%pixel.weights, %pixel], [%weight.next, %group]
  %before = phi <16 x i32> [zeroinitializer, %pixel], [%sums, %group]
  %bytes = load <16 x i8>, ptr %in, align 1
  %words = zext <16 x i8> %bytes to <16 x i32>
  %weight = load <16 x i32>, ptr %weight.at, align 4
  %products = mul <16 x i32> %words, %weight
  %sums = add <16 x i32> %before, %products
  %in.next = getelementptr i8, ptr %in, i64 16
  %weight.next = getelementptr i32, ptr %weight.at, i64 16
  %left.next = sub i64 %left, 1
  %more.groups = icmp ne i64 %left.next, 0
  br i1 %more.groups, label %group, label %pixel.end
pixel.end:
  %low = shufflevector <16 x i32> %sums, <16 x i32> poison,
      <8 x i32> <i32 0, i32 1, i32 2, i32 3, i32 4, i32 5, i32 6, i32 7>
  %high = shufflevector <16 x i32> %sums, <16 x i32> poison,
      <8 x i32> <i32 8, i32 9, i32 10, i32 11, i32 12, i32 13, i32 14, i32 15>
  %pairs = add <8 x i32> %low, %high
  %even = shufflevector <8 x i32> %pairs, <8 x i32> poison, <4 x i32> <i32 0, i32 1, i32 2, i32 3>
  %odd = shufflevector <8 x i32> %pairs, <8 x i32> poison, <4 x i32> <i32 4, i32 5, i32 6, i32 7>
  %total = add <4 x i32> %even, %odd
  %rounded = add <4 x i32> %total, splat (i32 2097152)
  %whole = lshr <4 x i32> %rounded, splat (i32 22)
  %result = trunc <4 x i32> %whole to <4 x i8>
  store <4 x i8> %result, ptr %out, align 1
  %out.next = getelementptr i8, ptr %out, i64 3
  %x.next = add i64 %x, 1
  %more.pixels = icmp ult i64 %x.next, %columns
  br i1 %more.pixels, label %pixel, label %row.end
row.end:
  %y.next = add i64 %y, 1
  %more.rows = icmp ult i64 %y.next, %rows
  br i1 %more.rows, label %row, label %finish
finish:
  ret void
}

; Filters down each column of bytes. Row `y` takes `taps` rows from byte `starts[y]` on. It reads
; and writes up to 31 bytes past the ends.
define void @down(ptr noalias %to, ptr noalias %from, ptr noalias %starts, ptr noalias %weights,
                  i64 %taps, i64 %rows, i64 %pitch) nounwind {
entry:
  br label %row
row:
  %y = phi i64 [0, %entry], [%y.next, %row.end]
  %row.weights = phi ptr [%weights, %entry], [%weight.next, %row.end]
  %start.at = getelementptr i64, ptr %starts, i64 %y
  %start = load i64, ptr %start.at
  %row.from = getelementptr i8, ptr %from, i64 %start
  %row.offset = mul i64 %y, %pitch
  %row.to = getelementptr i8, ptr %to, i64 %row.offset
  br label %vector
vector:
  %x = phi i64 [0, %row], [%x.next, %vector.end]
  %vector.from = getelementptr i8, ptr %row.from, i64 %x
  br label %tap
tap:
  %left = phi i64 [%taps, %vector], [%left.next, %tap]
  %in = phi ptr [%vector.from, %vector], [%in.next, %tap]
  %weight.at = phi ptr [%row.weights, %vector], [%weight.next, %tap]
  %before = phi <32 x i32> [splat (i32 2097152), %vector], [%sums, %tap]
  %bytes = load <32 x i8>, ptr %in, align 1
  %words = zext <32 x i8> %bytes to <32 x i32>
  %one = load <1 x i32>, ptr %weight.at
  %weight = shufflevector <1 x i32> %one, <1 x i32> poison, <32 x i32> zeroinitializer
  %products = mul <32 x i32> %words, %weight
  %sums = add <32 x i32> %before, %products
  %in.next = getelementptr i8, ptr %in, i64 %pitch
  %weight.next = getelementptr i32, ptr %weight.at, i64 1
  %left.next = sub i64 %left, 1
  %more.taps = icmp ne i64 %left.next, 0
  br i1 %more.taps, label %tap, label %vector.end
vector.end:
  %whole = lshr <32 x i32> %sums, splat (i32 22)
  %result = trunc <32 x i32> %whole to <32 x i8>
  %out = getelementptr i8, ptr %row.to, i64 %x
  store <32 x i8> %result, ptr %out, align 1
  %x.next = add i64 %x, 32
  %more.vectors = icmp ult i64 %x.next, %pitch
  br i1 %more.vectors, label %vector, label %row.end
row.end:
  %y.next = add i64 %y, 1
  %more.rows = icmp ult i64 %y.next, %rows
  br i1 %more.rows, label %row, label %finish
finish:
  ret void
}

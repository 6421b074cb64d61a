; The routines with which the pool's threads share a copy (see copying.py).
;
; The ranges are a task's number and the count of tasks. The pointers are the target, the source, and
; the target's size in bytes.

define void @copy_share(ptr %ranges, ptr %pointers) nounwind {
  %share = call {ptr, ptr, i64} @share(ptr %ranges, ptr %pointers, i64 1)
  %to = extractvalue {ptr, ptr, i64} %share, 0
  %from = extractvalue {ptr, ptr, i64} %share, 1
  %bytes = extractvalue {ptr, ptr, i64} %share, 2
  call void @llvm.memcpy.p0.p0.i64(ptr %to, ptr %from, i64 %bytes, i1 false)
  ret void
}

; Copies with non-temporal stores, to a target that is aligned to 64 bytes.
define void @stream_share(ptr %ranges, ptr %pointers) nounwind {
entry:
  %share = call {ptr, ptr, i64} @share(ptr %ranges, ptr %pointers, i64 1)
  %to = extractvalue {ptr, ptr, i64} %share, 0
  %from = extractvalue {ptr, ptr, i64} %share, 1
  %bytes = extractvalue {ptr, ptr, i64} %share, 2
  br label %check
check:
  %done = phi i64 [0, %entry], [%more, %copy]
  %to.at = getelementptr i8, ptr %to, i64 %done
  %from.at = getelementptr i8, ptr %from, i64 %done
  %more = add i64 %done, 64
  %whole = icmp ule i64 %more, %bytes
  br i1 %whole, label %copy, label %finish
copy:
  %line = load <8 x i64>, ptr %from.at, align 1
  store <8 x i64> %line, ptr %to.at, align 64, !nontemporal !{i32 1}
  br label %check
finish:
  %left = sub i64 %bytes, %done
  call void @llvm.memcpy.p0.p0.i64(ptr %to.at, ptr %from.at, i64 %left, i1 false)
  fence seq_cst  ; nothing weaker orders non-temporal stores
  ret void
}

; Returns a task's target, source and size, if the source is `ratio` times as large. Shares are whole
; pages, apart from the last.
define internal {ptr, ptr, i64} @share(ptr %ranges, ptr %pointers, i64 %ratio) nounwind {
  %numbers = load {i64, i64}, ptr %ranges
  %task = extractvalue {i64, i64} %numbers, 0
  %tasks = extractvalue {i64, i64} %numbers, 1
  %whole = load {ptr, ptr, i64}, ptr %pointers
  %target = extractvalue {ptr, ptr, i64} %whole, 0
  %source = extractvalue {ptr, ptr, i64} %whole, 1
  %size = extractvalue {ptr, ptr, i64} %whole, 2
  %even = udiv i64 %size, %tasks
  %raised = add i64 %even, 4096
  %most = and i64 %raised, -4096
  %start = mul i64 %task, %most
  %rest = call i64 @llvm.usub.sat.i64(i64 %size, i64 %start)
  %bytes = call i64 @llvm.umin.i64(i64 %rest, i64 %most)
  %to = getelementptr i8, ptr %target, i64 %start
  %skipped = mul i64 %start, %ratio
  %from = getelementptr i8, ptr %source, i64 %skipped
  %one = insertvalue {ptr, ptr, i64} poison, ptr %to, 0
  %two = insertvalue {ptr, ptr, i64} %one, ptr %from, 1
  %all = insertvalue {ptr, ptr, i64} %two, i64 %bytes, 2
  ret {ptr, ptr, i64} %all
}

declare i64 @llvm.usub.sat.i64(i64, i64)
declare i64 @llvm.umin.i64(i64, i64)

; A routine like those of copying.ll, for processors that convert floats to halves.

; Rounds to nearest even. Whole cache lines of the target get non-temporal stores.
define void @narrow_share(ptr %ranges, ptr %pointers) nounwind {
entry:
  %share = call {ptr, ptr, i64} @share(ptr %ranges, ptr %pointers, i64 2)
  %to = extractvalue {ptr, ptr, i64} %share, 0
  %from = extractvalue {ptr, ptr, i64} %share, 1
  %bytes = extractvalue {ptr, ptr, i64} %share, 2
  %count = lshr i64 %bytes, 1
  br label %check
check:
  %done = phi i64 [0, %entry], [%after.line, %line], [%after.one, %one]
  %any = icmp ult i64 %done, %count
  br i1 %any, label %choose, label %finish
choose:
  %to.at = getelementptr half, ptr %to, i64 %done
  %from.at = getelementptr float, ptr %from, i64 %done
  %after.line = add i64 %done, 32
  %after.one = add i64 %done, 1
  %address = ptrtoint ptr %to.at to i64
  %within = and i64 %address, 63
  %aligned = icmp eq i64 %within, 0
  %fits = icmp ule i64 %after.line, %count
  %whole = and i1 %aligned, %fits
  br i1 %whole, label %line, label %one
line:
  %floats = load <32 x float>, ptr %from.at, align 1
  %halves = fptrunc <32 x float> %floats to <32 x half>
  %words = bitcast <32 x half> %halves to <8 x i64>
  store <8 x i64> %words, ptr %to.at, align 64, !nontemporal !{i32 1}
  br label %check
one:
  %float = load float, ptr %from.at, align 1
  %half = fptrunc float %float to half
  store half %half, ptr %to.at, align 1
  br label %check
finish:
  fence seq_cst  ; nothing weaker orders non-temporal stores
  ret void
}

; A built-in Python function that checks its guards, allocates the results and runs a program.
; bound_call.py writes the table that drives it, and replaces HEADER by the size of a PyObject.
;
; It uses only CPython's stable ABI, and the functions and fields that NumPy's ABI fixes.

%Array = type {
  [HEADER x i8],    ; 0: a PyObject, whose last word is its type
  ptr,              ; 1: its data
  i32, ptr,         ; 2: its rank; 3: its extents
  ptr, ptr,         ; strides and base
  ptr, i32          ; 6: its dtype; 7: its flags
}
%Span = type {ptr, ptr}  ; the start and the end of a list of records
%Table = type {
  ptr, ptr,         ; 0: ndarray; 1: None
  i64, ptr,         ; 2: the number of arguments; 3: an %Argument for each
  %Span,            ; 4: the prologue's %Instructions
  i64, %Span,       ; 5: the number of results; 6: a %Result for each
  %Span,            ; 7: the addresses of the checks' results
  ptr,              ; 8: the retry flags
  ptr,              ; 9: a Python function that runs the code, or null to call @run
  ptr, ptr, ptr,    ; 10: @run's cells; 11: its first phase; 12: its end
  ptr, ptr          ; 13: PyArray_NewCopy; 14: PyArray_Empty
}
; Its cell, dtype and rank, and a word for the address of its extents.
%Argument = type {ptr, ptr, i64, ptr}
%Instruction = type {i64, ptr, ptr, ptr, ptr}  ; as prologue.py has it
; Its cell, and an array to copy or else null, a rank, extents and a dtype.
%Result = type {ptr, ptr, i64, ptr, ptr}

; METH_FASTCALL. %self is the table, as an array. Returns a list of the results, or None if a guard,
; a check or a speculation fails.
define ptr @bound_call(ptr %self, ptr %arguments, i64 %count) nounwind {
entry:
  %table = call ptr @data(ptr %self)
  %matches = call i1 @bind_arguments(ptr %table, ptr %arguments, i64 %count)
  br i1 %matches, label %prologue, label %decline
prologue:
  %holds = call i1 @run_prologue(ptr %table)
  br i1 %holds, label %make_list, label %decline
make_list:
  %results.at = getelementptr %Table, ptr %table, i64 0, i32 5
  %results = load i64, ptr %results.at
  %list = call ptr @PyList_New(i64 %results)
  %no_list = icmp eq ptr %list, null
  br i1 %no_list, label %raise, label %allocate
allocate:
  %allocated = call i1 @allocate_results(ptr %table, ptr %list)
  br i1 %allocated, label %compute, label %drop_and_raise
compute:
  %ran = call i1 @run_code(ptr %table)
  br i1 %ran, label %verify, label %drop_and_raise
verify:
  %good = call i1 @has_succeeded(ptr %table)
  br i1 %good, label %exit, label %drop_and_decline
exit:
  ret ptr %list
drop_and_decline:
  call void @Py_DecRef(ptr %list)
  br label %decline
decline:
  %none.at = getelementptr %Table, ptr %table, i64 0, i32 1
  %none = load ptr, ptr %none.at
  call void @Py_IncRef(ptr %none)
  ret ptr %none
drop_and_raise:
  call void @Py_DecRef(ptr %list)
  br label %raise
raise:
  ret ptr null
}

define internal i1 @bind_arguments(ptr %table, ptr %arguments, i64 %count) nounwind {
entry:
  %ndarray = load ptr, ptr %table
  %wanted.at = getelementptr %Table, ptr %table, i64 0, i32 2
  %wanted = load i64, ptr %wanted.at
  %first.at = getelementptr %Table, ptr %table, i64 0, i32 3
  %first = load ptr, ptr %first.at
  %same_count = icmp eq i64 %count, %wanted
  br i1 %same_count, label %check, label %mismatch
check:
  %number = phi i64 [0, %entry], [%next, %bind]
  %done = icmp eq i64 %number, %count
  br i1 %done, label %exit, label %check_type
check_type:
  %array.at = getelementptr ptr, ptr %arguments, i64 %number
  %array = load ptr, ptr %array.at
  %body = getelementptr %Array, ptr %array, i64 0, i32 1
  %type.at = getelementptr ptr, ptr %body, i64 -1
  %type = load ptr, ptr %type.at
  %is_array = icmp eq ptr %type, %ndarray
  br i1 %is_array, label %check_array, label %mismatch
check_array:
  %argument = getelementptr %Argument, ptr %first, i64 %number
  %fits = call i1 @fits(ptr %array, ptr %argument)
  br i1 %fits, label %bind, label %mismatch
bind:
  %cell = load ptr, ptr %argument
  %data = call ptr @data(ptr %array)
  store ptr %data, ptr %cell
  %word.at = getelementptr %Argument, ptr %argument, i64 0, i32 3
  %word = load ptr, ptr %word.at
  %extents.at = getelementptr %Array, ptr %array, i64 0, i32 3
  %extents = load ptr, ptr %extents.at
  store ptr %extents, ptr %word
  %next = add i64 %number, 1
  br label %check
exit:
  ret i1 true
mismatch:
  ret i1 false
}

; Returns whether an array is C-contiguous, and has an %Argument's type and rank.
define internal i1 @fits(ptr %array, ptr %argument) nounwind {
entry:
  %wanted = load %Argument, ptr %argument
  %wanted.dtype = extractvalue %Argument %wanted, 1
  %wanted.rank = extractvalue %Argument %wanted, 2
  %dtype.at = getelementptr %Array, ptr %array, i64 0, i32 6
  %dtype = load ptr, ptr %dtype.at
  %equal = call i32 @PyObject_RichCompareBool(ptr %dtype, ptr %wanted.dtype, i32 2)  ; Py_EQ
  %same_dtype = icmp eq i32 %equal, 1
  %flags.at = getelementptr %Array, ptr %array, i64 0, i32 7
  %flags = load i32, ptr %flags.at
  %contiguous = trunc i32 %flags to i1  ; NPY_ARRAY_C_CONTIGUOUS
  %rank.at = getelementptr %Array, ptr %array, i64 0, i32 2
  %rank.32 = load i32, ptr %rank.at
  %rank = zext i32 %rank.32 to i64
  %same_rank = icmp eq i64 %rank, %wanted.rank
  %readable = and i1 %same_dtype, %contiguous
  %fits = and i1 %readable, %same_rank
  ret i1 %fits
}

; Interprets the instructions, and returns false at the first that fails.
define internal i1 @run_prologue(ptr %table) nounwind {
entry:
  %span.at = getelementptr %Table, ptr %table, i64 0, i32 4
  %span = load %Span, ptr %span.at
  %first = extractvalue %Span %span, 0
  %end = extractvalue %Span %span, 1
  br label %check
check:
  %instruction = phi ptr [%first, %entry], [%next, %store]
  %done = icmp eq ptr %instruction, %end
  br i1 %done, label %exit, label %decode
decode:
  %fields = load %Instruction, ptr %instruction
  %op = extractvalue %Instruction %fields, 0
  %a.at = extractvalue %Instruction %fields, 2
  %b.at = extractvalue %Instruction %fields, 3
  %c.at = extractvalue %Instruction %fields, 4
  %a = load i64, ptr %a.at
  %b = load i64, ptr %b.at
  %c = load i64, ptr %c.at
  %address.number = add i64 %a, %b
  %address = inttoptr i64 %address.number to ptr
  switch i64 %op, label %within [
    i64 0, label %multiply_add
    i64 1, label %check_divisor
    i64 2, label %maximum
    i64 3, label %load_32
    i64 4, label %load_64
  ]
multiply_add:
  %product.pair = call {i64, i1} @llvm.smul.with.overflow.i64(i64 %a, i64 %b)
  %product = extractvalue {i64, i1} %product.pair, 0
  %product.overflows = extractvalue {i64, i1} %product.pair, 1
  %sum.pair = call {i64, i1} @llvm.sadd.with.overflow.i64(i64 %product, i64 %c)
  %sum = extractvalue {i64, i1} %sum.pair, 0
  %sum.overflows = extractvalue {i64, i1} %sum.pair, 1
  %overflows = or i1 %product.overflows, %sum.overflows
  br i1 %overflows, label %fail, label %store
check_divisor:
  %positive = icmp sgt i64 %b, 0
  br i1 %positive, label %floor_divide, label %fail
floor_divide:
  %truncated = sdiv i64 %a, %b
  %remainder = srem i64 %a, %b
  %borrow = ashr i64 %remainder, 63
  %quotient = add i64 %truncated, %borrow
  br label %store
maximum:
  %a.greater = icmp sgt i64 %a, %b
  %greater = select i1 %a.greater, i64 %a, i64 %b
  br label %store
load_32:
  %narrow = load i32, ptr %address, align 1
  %extended = sext i32 %narrow to i64
  br label %store
load_64:
  %wide = load i64, ptr %address, align 1
  br label %store
within:
  %above = icmp sge i64 %a, %b
  %below = icmp sle i64 %a, %c
  %inside = and i1 %above, %below
  br i1 %inside, label %store, label %fail
store:
  %result = phi i64 [%sum, %multiply_add], [%quotient, %floor_divide], [%greater, %maximum],
                    [%extended, %load_32], [%wide, %load_64], [%a, %within]
  %target = extractvalue %Instruction %fields, 1
  store i64 %result, ptr %target
  %next = getelementptr %Instruction, ptr %instruction, i64 1
  br label %check
exit:
  ret i1 true
fail:
  ret i1 false
}

; Fills the list with new arrays, and binds them. Returns false if Python has raised.
define internal i1 @allocate_results(ptr %table, ptr %list) nounwind {
entry:
  %span.at = getelementptr %Table, ptr %table, i64 0, i32 6
  %span = load %Span, ptr %span.at
  %first = extractvalue %Span %span, 0
  %end = extractvalue %Span %span, 1
  br label %check
check:
  %number = phi i64 [0, %entry], [%next, %bind]
  %record = getelementptr %Result, ptr %first, i64 %number
  %done = icmp eq ptr %record, %end
  br i1 %done, label %exit, label %allocate
allocate:
  %cell = load ptr, ptr %record
  %array = call ptr @new_array(ptr %table, ptr %record)
  %raised = icmp eq ptr %array, null
  br i1 %raised, label %fail, label %bind
bind:
  %data = call ptr @data(ptr %array)
  store ptr %data, ptr %cell
  call i32 @PyList_SetItem(ptr %list, i64 %number, ptr %array)
  %next = add i64 %number, 1
  br label %check
exit:
  ret i1 true
fail:
  ret i1 false
}

define internal ptr @new_array(ptr %table, ptr %result) nounwind {
entry:
  %fields = load %Result, ptr %result
  %constant = extractvalue %Result %fields, 1
  %is_computed = icmp eq ptr %constant, null
  br i1 %is_computed, label %allocate, label %copy
copy:
  %new_copy.at = getelementptr %Table, ptr %table, i64 0, i32 13
  %new_copy = load ptr, ptr %new_copy.at
  %copied = call ptr %new_copy(ptr %constant, i32 0)  ; NPY_CORDER
  ret ptr %copied
allocate:
  %rank = extractvalue %Result %fields, 2
  %rank.32 = trunc i64 %rank to i32
  %extents = extractvalue %Result %fields, 3
  %dtype = extractvalue %Result %fields, 4
  call void @Py_IncRef(ptr %dtype)  ; the array takes over this reference
  %empty.at = getelementptr %Table, ptr %table, i64 0, i32 14
  %empty = load ptr, ptr %empty.at
  %array = call ptr %empty(i32 %rank.32, ptr %extents, ptr %dtype, i32 0)
  ret ptr %array
}

; Runs the program without the GIL. Returns false if Python has raised.
define internal i1 @run_code(ptr %table) nounwind {
entry:
  %function.at = getelementptr %Table, ptr %table, i64 0, i32 9
  %function = load ptr, ptr %function.at
  %is_native = icmp eq ptr %function, null
  br i1 %is_native, label %native, label %python
native:
  %call.at = getelementptr %Table, ptr %table, i64 0, i32 10
  %call = load {ptr, ptr, ptr}, ptr %call.at
  %cells = extractvalue {ptr, ptr, ptr} %call, 0
  %first = extractvalue {ptr, ptr, ptr} %call, 1
  %end = extractvalue {ptr, ptr, ptr} %call, 2
  %thread = call ptr @PyEval_SaveThread()
  call ptr @run(ptr null, ptr %cells, ptr %first, ptr %end)
  call void @PyEval_RestoreThread(ptr %thread)
  ret i1 true
python:
  %returned = call ptr @PyObject_CallNoArgs(ptr %function)
  call void @Py_DecRef(ptr %returned)  ; it accepts null
  %ran = icmp ne ptr %returned, null
  ret i1 %ran
}

; Clears the retry flags, and returns whether none was set and every check has passed.
define internal i1 @has_succeeded(ptr %table) nounwind {
entry:
  %flags.at.at = getelementptr %Table, ptr %table, i64 0, i32 8
  %flags.at = load ptr, ptr %flags.at.at
  %flags = load i64, ptr %flags.at
  store i64 0, ptr %flags.at
  %span.at = getelementptr %Table, ptr %table, i64 0, i32 7
  %span = load %Span, ptr %span.at
  %first = extractvalue %Span %span, 0
  %end = extractvalue %Span %span, 1
  %clear = icmp eq i64 %flags, 0
  br i1 %clear, label %check, label %fail
check:
  %record = phi ptr [%first, %entry], [%next, %read]
  %done = icmp eq ptr %record, %end
  br i1 %done, label %exit, label %read
read:
  %result.at = load ptr, ptr %record
  %result = load i8, ptr %result.at
  %passed = icmp ne i8 %result, 0
  %next = getelementptr ptr, ptr %record, i64 1
  br i1 %passed, label %check, label %fail
exit:
  ret i1 true
fail:
  ret i1 false
}

define internal ptr @data(ptr %array) nounwind {
  %data.at = getelementptr %Array, ptr %array, i64 0, i32 1
  %data = load ptr, ptr %data.at
  ret ptr %data
}

declare {i64, i1} @llvm.sadd.with.overflow.i64(i64, i64)
declare {i64, i1} @llvm.smul.with.overflow.i64(i64, i64)
declare i32 @PyList_SetItem(ptr, i64, ptr)
declare i32 @PyObject_RichCompareBool(ptr, ptr, i32)
declare ptr @PyEval_SaveThread()
declare ptr @PyList_New(i64)
declare ptr @PyObject_CallNoArgs(ptr)
declare void @PyEval_RestoreThread(ptr)
declare void @Py_DecRef(ptr)
declare void @Py_IncRef(ptr)

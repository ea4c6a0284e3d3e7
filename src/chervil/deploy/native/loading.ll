; Makes an engine from the weights, and frees it.

; A register, and the address that it gets: a fixed one, or else this offset into the weights. -1 ends the table.
%Link = type { i32, ptr, i64 }

@read_binary = private constant [3 x i8] c"rb\00"
@checksum = private constant [2 x i64] [$checksum]

; The header detects another export's weights, and the checksum of weights.py detects damage.
define internal i1 @weights_match(ptr %weights) #1 {
entry:
  %order = call i32 @memcmp(ptr %weights, ptr @weights_header, ptr inttoptr (i32 64 to ptr))
  %is.ours = icmp eq i32 %order, 0
  %end = getelementptr i8, ptr %weights, i64 $weights_bytes
  br i1 %is.ours, label %add, label %fail
add:
  %word.at = phi ptr [%weights, %entry], [%word.next, %add]
  %total = phi i64 [0, %entry], [%total.next, %add]
  %weighted = phi i64 [0, %entry], [%weighted.next, %add]
  %word = load i32, ptr %word.at
  %wide = zext i32 %word to i64
  %total.next = add i64 %total, %wide
  %weighted.next = add i64 %weighted, %total.next
  %word.next = getelementptr i32, ptr %word.at, i32 1
  %more = icmp ne ptr %word.next, %end
  br i1 %more, label %add, label %compare
compare:
  %total.wanted = call i64 @get(ptr @checksum, i32 0)
  %weighted.wanted = call i64 @get(ptr @checksum, i32 1)
  %total.same = icmp eq i64 %total.next, %total.wanted
  %weighted.same = icmp eq i64 %weighted.next, %weighted.wanted
  %same = and i1 %total.same, %weighted.same
  ret i1 %same
fail:
  ret i1 false
}

; What both ways of loading check first.
define internal i32 @check_before_loading(ptr %source, ptr %result) #1 {
  %has.result = icmp ne ptr %result, null
  br i1 %has.result, label %clear, label %fail
clear:
  store ptr null, ptr %result
  %has.source = icmp ne ptr %source, null
  br i1 %has.source, label %check, label %fail
check:
  %fits = call i1 @processor_fits()
  %status = select i1 %fits, i32 $OK, i32 $ERROR_PROCESSOR
  ret i32 %status
fail:
  ret i32 $ERROR_ARGUMENT
}

; `own` is the weights' block or null. The engine takes it, or else it is freed.
define internal i32 @new_engine(ptr %weights, ptr %own, ptr %result) #1 {
entry:
  %matches = call i1 @weights_match(ptr %weights)
  br i1 %matches, label %ask, label %fail
ask:
  %engine = call ptr @calloc(ptr inttoptr (i32 1 to ptr), ptr getelementptr (%Engine, ptr null, i32 1))
  %got = icmp ne ptr %engine, null
  br i1 %got, label %fill, label %fail
fill:
  store ptr %own, ptr %engine
  %mailbox = call ptr @mailbox_of(ptr %engine)
  %yield = load ptr, ptr @yield_function
  call void @set_address(ptr %mailbox, i32 $yield_slot, ptr %yield)
  %sleep = load ptr, ptr @sleep_function
  call void @set_address(ptr %mailbox, i32 $sleep_slot, ptr %sleep)
  %registers = call ptr @registers_of(ptr %engine)
  %bytes = mul i64 $registers, 8
  call void @llvm.memcpy.p0.p0.i64(ptr %registers, ptr @first_registers, i64 %bytes, i1 false)
  call void @set_address(ptr %registers, i32 $MAILBOX, ptr %mailbox)
  call void @set(ptr %registers, i32 $THREADS, i64 1)
  %fault = getelementptr i64, ptr %registers, i32 $FAULT
  call void @set_address(ptr %registers, i32 $FAULT_ADDRESS, ptr %fault)
  br label %look
look:
  %link.at = phi ptr [@links, %fill], [%link.next, %join]
  %link = load %Link, ptr %link.at
  %number = extractvalue %Link %link, 0
  %more = icmp sge i32 %number, 0
  br i1 %more, label %join, label %done
join:
  %fixed = extractvalue %Link %link, 1
  %offset = extractvalue %Link %link, 2
  %is.fixed = icmp ne ptr %fixed, null
  %weight = getelementptr i8, ptr %weights, i64 %offset
  %address = select i1 %is.fixed, ptr %fixed, ptr %weight
  call void @set_address(ptr %registers, i32 %number, ptr %address)
  %link.next = getelementptr %Link, ptr %link.at, i32 1
  br label %look
done:
  store ptr %engine, ptr %result
  ret i32 $OK
fail:
  %status = phi i32 [$ERROR_WEIGHTS, %entry], [$ERROR_MEMORY, %ask]
  call void @free_block(ptr %own)
  ret i32 %status
}

define i32 @${name}_load(ptr %path, ptr %result) #1 {
entry:
  %allowed = call i32 @check_before_loading(ptr %path, ptr %result)
  %may = icmp eq i32 %allowed, $OK
  br i1 %may, label %ask, label %fail
ask:
  ; One byte more, to detect a longer file.
  %capacity = add i64 $weights_bytes, 1
  %block = call ptr @new_block(i64 %capacity)
  %got = icmp ne ptr %block, null
  br i1 %got, label %open, label %fail
open:
  %file = call ptr @fopen(ptr %path, ptr @read_binary)
  %is.open = icmp ne ptr %file, null
  br i1 %is.open, label %read, label %fail
read:
  %max.count = inttoptr i64 %capacity to ptr
  %count = call ptr @fread(ptr %block, ptr inttoptr (i32 1 to ptr), ptr %max.count, ptr %file)
  %error = call i32 @ferror(ptr %file)
  call i32 @fclose(ptr %file)
  %is.read = icmp eq i32 %error, 0
  %cause = select i1 %is.read, i32 $ERROR_WEIGHTS, i32 $ERROR_FILE
  %is.whole = icmp eq ptr %count, inttoptr (i64 $weights_bytes to ptr)
  br i1 %is.whole, label %make, label %fail
make:
  %made = call i32 @new_engine(ptr %block, ptr %block, ptr %result)
  ret i32 %made
fail:
  %status = phi i32 [%allowed, %entry], [$ERROR_MEMORY, %ask], [$ERROR_FILE, %open], [%cause, %read]
  %unused = phi ptr [null, %entry], [null, %ask], [%block, %open], [%block, %read]
  call void @free_block(ptr %unused)
  ret i32 %status
}

define i32 @${name}_load_memory(ptr %weights, ptr %size, ptr %result) #1 {
entry:
  %allowed = call i32 @check_before_loading(ptr %weights, ptr %result)
  %may = icmp eq i32 %allowed, $OK
  br i1 %may, label %measure, label %fail
measure:
  %is.whole = icmp eq ptr %size, inttoptr (i64 $weights_bytes to ptr)
  br i1 %is.whole, label %place, label %fail
place:
  %number = ptrtoint ptr %weights to i32
  %past = and i32 %number, 63
  %is.aligned = icmp eq i32 %past, 0
  br i1 %is.aligned, label %make, label %ask
ask:
  %block = call ptr @new_block(i64 $weights_bytes)
  %got = icmp ne ptr %block, null
  br i1 %got, label %copy, label %fail
copy:
  call void @llvm.memcpy.p0.p0.i64(ptr %block, ptr %weights, i64 $weights_bytes, i1 false)
  br label %make
make:
  %used = phi ptr [%weights, %place], [%block, %copy]
  %own = phi ptr [null, %place], [%block, %copy]
  %made = call i32 @new_engine(ptr %used, ptr %own, ptr %result)
  ret i32 %made
fail:
  %status = phi i32 [%allowed, %entry], [$ERROR_WEIGHTS, %measure], [$ERROR_MEMORY, %ask]
  ret i32 %status
}

define void @${name}_unload(ptr %engine) #1 {
entry:
  %registers = call ptr @registers_of(ptr %engine)
  %exists = icmp ne ptr %engine, null
  br i1 %exists, label %look, label %done
look:
  %number.at = phi ptr [@blocks, %entry], [%number.next, %release]
  %number = load i32, ptr %number.at
  %more = icmp sge i32 %number, 0
  br i1 %more, label %release, label %finish
release:
  %block = call ptr @get_address(ptr %registers, i32 %number)
  call void @free_block(ptr %block)
  %number.next = getelementptr i32, ptr %number.at, i32 1
  br label %look
finish:
  call void @end_pool(ptr %engine)
  %own = call ptr @setting(ptr %engine, i32 0)
  call void @free_block(ptr %own)
  call void @free(ptr %engine)
  br label %done
done:
  ret void
}

declare i32 @memcmp(ptr, ptr, ptr) nounwind
declare ptr @fopen(ptr, ptr) nounwind
declare ptr @fread(ptr, ptr, ptr, ptr) nounwind
declare i32 @ferror(ptr) nounwind
declare i32 @fclose(ptr) nounwind

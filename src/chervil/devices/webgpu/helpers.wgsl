// 64-bit integers as (low, high) words, and tests of floats by their bits. A shader gets the functions that it names.

fn is_nan(x: f32) -> bool {
  return (bitcast<u32>(x) & 0x7fffffffu) > 0x7f800000u;
}

fn from_bits(bits: u32) -> f32 {
  return bitcast<f32>(bits);
}

fn opaque(x: f32, zero: i32) -> f32 {
  return bitcast<f32>(bitcast<i32>(x) ^ zero);
}

fn widen_float16(x: u32) -> f32 {
  // unpack2x16float need not keep infinities, NaN or subnormal numbers.
  let code = x & 0x7fffu;
  let normal = (code << 13u) + select(0x38000000u, 0x70000000u, code >= 0x7c00u);
  let small = bitcast<u32>(f32(code) * 0x1p-24f);
  return bitcast<f32>(select(normal, small, code < 0x400u) | ((x & 0x8000u) << 16u));
}

fn add64(a: vec2u, b: vec2u) -> vec2u {
  let low = a.x + b.x;
  return vec2u(low, a.y + b.y + u32(low < a.x));
}

fn sub64(a: vec2u, b: vec2u) -> vec2u {
  return vec2u(a.x - b.x, a.y - b.y - u32(a.x < b.x));
}

fn neg64(a: vec2u) -> vec2u {
  return sub64(vec2u(), a);
}

fn abs64(a: vec2u) -> vec2u {
  return select(a, neg64(a), i32(a.y) < 0);
}

fn mul64(a: vec2u, b: vec2u) -> vec2u {
  let low = vec2u(a.x, b.x) & vec2u(0xffffu);
  let high = vec2u(a.x, b.x) >> vec2u(16u);
  let first = high.x * low.y + ((low.x * low.y) >> 16u);
  let second = low.x * high.y + (first & 0xffffu);
  return vec2u(a.x * b.x, high.x * high.y + (first >> 16u) + (second >> 16u) + a.x * b.y + a.y * b.x);
}

fn lt_u64(a: vec2u, b: vec2u) -> bool {
  return (a.y < b.y) | ((a.y == b.y) & (a.x < b.x));
}

fn lt_i64(a: vec2u, b: vec2u) -> bool {
  return (i32(a.y) < i32(b.y)) | ((a.y == b.y) & (a.x < b.x));
}

fn shl64(a: vec2u, count: vec2u) -> vec2u {
  let n = count.x & 31u;
  return select(vec2u(a.x << n, (a.y << n) | ((a.x >> 1u) >> (31u - n))), vec2u(0u, a.x << n), count.x > 31u);
}

fn shr_u64(a: vec2u, count: vec2u) -> vec2u {
  let n = count.x & 31u;
  return select(vec2u((a.x >> n) | ((a.y << 1u) << (31u - n)), a.y >> n), vec2u(a.y >> n, 0u), count.x > 31u);
}

fn shr_i64(a: vec2u, count: vec2u) -> vec2u {
  let sign = vec2u(u32(i32(a.y) >> 31u));
  return shr_u64(a ^ sign, count) ^ sign;
}

fn divide_roughly(state: vec4u, b: vec2u) -> vec4u {
  // For (quotient, rest): a guess that is never too large, and right to 19 bits.
  let guess = f32_to_u64(u64_to_f32(state.zw) / u64_to_f32(b) * 0x1.ffffep-1f);
  return vec4u(add64(state.xy, guess), sub64(state.zw, mul64(guess, b)));
}

fn div_u64(a: vec2u, b: vec2u) -> vec2u {
  // It has no loop, which would count toward a driver's limit.
  if ((a.y | b.y) == 0u) {
    return vec2u(a.x / b.x, 0u);
  }
  let state = divide_roughly(divide_roughly(divide_roughly(divide_roughly(vec4u(0u, 0u, a), b), b), b), b);
  return add64(state.xy, vec2u(u32(!lt_u64(state.zw, b)), 0u));
}

fn div_i64(a: vec2u, b: vec2u) -> vec2u {
  let size = div_u64(abs64(a), abs64(b));
  return select(size, neg64(size), i32(a.y ^ b.y) < 0);
}

fn u64_to_f32(a: vec2u) -> f32 {
  // The top 31 bits, with a last one that tells whether any were dropped, round as the whole number does.
  let width = select(64u - countLeadingZeros(a.y), 32u - countLeadingZeros(a.x), a.y == 0u);
  let dropped = vec2u(max(width, 31u) - 31u, 0u);
  let top = shr_u64(a, dropped);
  return f32(i32(top.x | u32(any(shl64(top, dropped) != a)))) * bitcast<f32>((dropped.x + 127u) << 23u);
}

fn i64_to_f32(a: vec2u) -> f32 {
  return bitcast<f32>(bitcast<u32>(u64_to_f32(abs64(a))) | (a.y & 0x80000000u));
}

fn f32_to_u64(x: f32) -> vec2u {
  let bits = bitcast<u32>(x);
  let exponent = bits >> 23u;
  let mantissa = vec2u((bits & 0x7fffffu) | 0x800000u, 0u);
  let whole = select(shr_u64(mantissa, vec2u(150u - exponent)), shl64(mantissa, vec2u(exponent - 150u)), exponent > 150u);
  return select(select(whole, vec2u(0xffffffffu), exponent > 190u), vec2u(), (exponent < 127u) | (bits > 0x7f800000u));
}

fn f32_to_i64(x: f32) -> vec2u {
  let size = f32_to_u64(bitcast<f32>(bitcast<u32>(x) & 0x7fffffffu));
  let saturates = i32(size.y) < 0;
  let below = select(neg64(size), vec2u(0u, 0x80000000u), saturates);
  return select(select(size, vec2u(0xffffffffu, 0x7fffffffu), saturates), below, bitcast<i32>(x) < 0);
}

fn f32_to_u32(x: f32) -> u32 {
  let whole = f32_to_u64(x);
  return select(whole.x, 0xffffffffu, whole.y != 0u);
}

//! The instructions in which each lane computes one word from its own.

use half::{bf16, f16};

pub type Function = fn(u32, u32, u32) -> u32;

fn half(word: u32, at: usize) -> f32 {
    f32::from_bits(word >> (16 * at) << 16)
}

pub fn function(name: &str) -> Option<Function> {
    fn f(bits: u32) -> f32 {
        f32::from_bits(bits)
    }
    fn pair(high: u16, low: u16) -> u32 {
        u32::from(high) << 16 | u32::from(low)
    }
    Some(match name {
        "mov.u32" | "mov.b32" => |a, _, _| a,
        "add.s32" => |a, b, _| a.wrapping_add(b),
        "sub.s32" => |a, b, _| a.wrapping_sub(b),
        "mul.lo.s32" => |a, b, _| a.wrapping_mul(b),
        "div.u32" => |a, b, _| a / b,
        "rem.u32" => |a, b, _| a % b,
        "min.s32" => |a, b, _| (a as i32).min(b as i32) as u32,
        "max.s32" => |a, b, _| (a as i32).max(b as i32) as u32,
        "and.b32" | "and.pred" => |a, b, _| a & b,
        "or.b32" | "or.pred" => |a, b, _| a | b,
        "xor.b32" => |a, b, _| a ^ b,
        "shl.b32" => |a, b, _| a.unbounded_shl(b),
        "shr.u32" => |a, b, _| a.unbounded_shr(b),
        "prmt.b32" => |a, b, c| {
            let bytes = (u64::from(b) << 32 | u64::from(a)).to_le_bytes();
            u32::from_le_bytes([0, 4, 8, 12].map(|at| {
                let byte = bytes[(c >> at & 7) as usize];
                if c >> at & 8 == 0 { byte } else { (byte as i8 >> 7) as u8 }
            }))
        },
        "setp.lt.s32" => |a, b, _| ((a as i32) < b as i32).into(),
        "setp.lt.f32" => |a, b, _| (f(a) < f(b)).into(),
        "selp.b32" => |a, b, c| if c == 1 { a } else { b },
        "add.f32" => |a, b, _| (f(a) + f(b)).to_bits(),
        "sub.f32" => |a, b, _| (f(a) - f(b)).to_bits(),
        "mul.f32" => |a, b, _| (f(a) * f(b)).to_bits(),
        "div.full.f32" => |a, b, _| (f(a) / f(b)).to_bits(),
        "fma.rn.f32" => |a, b, c| f(a).mul_add(f(b), f(c)).to_bits(),
        "max.NaN.f32" => |a, b, _| if f(a) > f(b) || f(a).is_nan() { a } else { b },
        "min.NaN.f32" => |a, b, _| if f(a) < f(b) || f(a).is_nan() { a } else { b },
        "ex2.approx.ftz.f32" => |a, _, _| f(a).exp2().to_bits(),
        "rsqrt.approx.f32" => |a, _, _| f(a).sqrt().recip().to_bits(),
        "cvt.rn.f32.s32" => |a, _, _| (a as i32 as f32).to_bits(),
        "cvt.f32.f16" => |a, _, _| f16::from_bits(a as u16).to_f32().to_bits(),
        "cvt.rn.f16x2.f32" => {
            |a, b, _| pair(f16::from_f32(f(a)).to_bits(), f16::from_f32(f(b)).to_bits())
        }
        "cvt.rn.bf16x2.f32" => {
            |a, b, _| pair(bf16::from_f32(f(a)).to_bits(), bf16::from_f32(f(b)).to_bits())
        }
        "fma.rn.bf16x2" => |a, b, c| {
            // XLA's threads take an f32 below the normal range for 0, which this instruction does not.
            let wide = |word, at| bf16::from_bits((half(word, at).to_bits() >> 16) as u16).to_f64();
            let each = |at| bf16::from_f64(wide(a, at).mul_add(wide(b, at), wide(c, at))).to_bits();
            pair(each(1), each(0))
        },
        "cvt.rna.tf32.f32" => |a, _, _| if f(a).is_finite() { (a + 0x1000) & !0x1fff } else { a },
        _ => return None,
    })
}

//! The instructions, and the loop around them.

use std::{
    arch::{asm, x86_64::__cpuid_count},
    marker::PhantomData,
    sync::LazyLock,
};

#[cfg(test)]
use super::stand_in::StandIn;
use super::{Blocks, Grid, SIDE, Words};

/// Proves that the processor has the registers, with products of both kinds.
#[derive(Clone, Copy)]
pub(crate) enum Amx {
    Hardware,
    #[cfg(test)]
    StandIn,
}

impl Amx {
    pub fn detect() -> Option<Amx> {
        // The bits for bf16, the registers and bytes. A processor with AVX-512, which is all that asks, has this leaf.
        const NEEDED: u32 = 1 << 22 | 1 << 24 | 1 << 25;
        (__cpuid_count(7, 0).edx & NEEDED == NEEDED).then_some(Amx::Hardware)
    }

    /// Whether this process may use them. Linux wants to be asked, and from then on refuses small signal stacks, so
    /// that waits for the first product.
    pub fn is_granted(self) -> bool {
        static GRANTED: LazyLock<bool> = LazyLock::new(|| {
            const ARCH_REQ_XCOMP_PERM: usize = 0x1023;
            const XFEATURE_XTILEDATA: usize = 18;
            // SAFETY: the request takes two numbers, and touches no memory.
            let answer = unsafe {
                libc::syscall(libc::SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA)
            };
            answer == 0 && Amx::Hardware.is_right()
        });
        !matches!(self, Amx::Hardware) || *GRANTED
    }

    /// Whether it gives what plain loops give, for products that use every register.
    fn is_right(self) -> bool {
        const N: usize = 3 * SIDE;
        let value = |side: usize, word: usize, part: usize| {
            ((word * (7 + 4 * side) + word / N + 5 * part) % 251) as i32 - 125 * side as i32
        };
        [(Words::Pairs, 2), (Words::Bytes, 4)].into_iter().all(|(words, parts)| {
            let bits = |value: i32| match words {
                Words::Pairs => (value as f32).to_bits() >> 16,
                Words::Bytes => value.cast_unsigned() & 0xff,
            };
            let [left, right] = [0, 1].map(|side| {
                let part = |word, part| bits(value(side, word, part)) << (32 / parts * part);
                Vec::from_iter(
                    (0..N * N).map(|word| (0..parts).map(|it| part(word, it)).sum::<u32>()),
                )
            });
            let (mut sums, open) = (vec![u32::MAX; N * N], self.open());
            for resumes in [false, true] {
                let ([left, right], sums) =
                    ([&left, &right].map(|it| (it.as_ptr(), N)), (sums.as_mut_ptr(), N));
                // SAFETY: all three are squares of that size.
                unsafe {
                    open.multiply(&Blocks { words, left, right, sums, sizes: [3; 3], resumes })
                };
            }
            // Whole numbers this small are exact in bf16, and their sums in f32.
            sums.iter().enumerate().all(|(at, &sum)| {
                let term = |it: usize| {
                    let (word, part) = (it / parts, it % parts);
                    2 * value(0, at / N * N + word, part) * value(1, word * N + at % N, part)
                };
                let wanted: i32 = (0..N * parts).map(term).sum();
                sum == if words == Words::Pairs {
                    (wanted as f32).to_bits()
                } else {
                    wanted.cast_unsigned()
                }
            })
        })
    }

    /// Gives this thread's registers their shape. It must [be granted](Self::is_granted).
    pub fn open(self) -> Open {
        #[repr(C, align(64))]
        struct Shapes([u8; 64]);
        // The first palette, then each register's bytes in a row, then its rows.
        const SHAPES: Shapes = Shapes({
            let (mut bytes, mut register) = ([0; 64], 0);
            bytes[0] = 1;
            while register < 8 {
                (bytes[16 + 2 * register], bytes[48 + register]) = (4 * SIDE as u8, SIDE as u8);
                register += 1;
            }
            bytes
        });
        match self {
            // SAFETY: `self` proves that the processor has the instruction, which reads 64 bytes.
            Amx::Hardware => unsafe {
                asm!("ldtilecfg [{}]", in(reg) &SHAPES, options(readonly, nostack, preserves_flags))
            },
            #[cfg(test)]
            Amx::StandIn => StandIn::configure(&SHAPES.0),
        }
        Open(self, PhantomData)
    }
}

/// One thread's use of the registers. Ending it spares the system saving them at each switch.
pub(crate) struct Open(Amx, PhantomData<*const ()>);

impl Open {
    /// # Safety
    /// The three matrices must have their sizes, and nothing else may use the sums meanwhile.
    pub unsafe fn multiply(&self, blocks: &Blocks) {
        // SAFETY: the caller's promise, and the registers have their shape.
        unsafe {
            match self.0 {
                Amx::Hardware => multiply::<Hardware>(blocks),
                #[cfg(test)]
                Amx::StandIn => multiply::<StandIn>(blocks),
            }
        }
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        match self.0 {
            // SAFETY: the processor has the instruction, and no compiled code uses these registers.
            Amx::Hardware => unsafe {
                asm!("tilerelease", options(nomem, nostack, preserves_flags))
            },
            #[cfg(test)]
            Amx::StandIn => StandIn::release(),
        }
    }
}

/// One function for each instruction. A constant is a register's number, and a stride is in bytes.
///
/// Each needs registers that have their shape, and [`SIDE`] rows at any address.
#[allow(clippy::missing_safety_doc)]
pub(super) trait Instructions {
    unsafe fn zero<const T: u8>();
    unsafe fn load<const T: u8>(from: *const u32, stride: usize);
    unsafe fn store<const T: u8>(to: *mut u32, stride: usize);
    unsafe fn multiply<const SUMS: u8, const LEFT: u8, const RIGHT: u8>(words: Words);
}

struct Hardware;

/// Assembly that stays in its order, since it is not pure.
macro_rules! instruction {
    ($($arguments:tt)*) => {
        // SAFETY: the caller's promise, and no compiled code uses these registers.
        unsafe { asm!($($arguments)*, options(nostack, preserves_flags)) }
    };
}

impl Instructions for Hardware {
    #[inline(always)]
    unsafe fn zero<const T: u8>() {
        instruction!("tilezero tmm{}", const T)
    }

    #[inline(always)]
    unsafe fn load<const T: u8>(from: *const u32, stride: usize) {
        instruction!("tileloadd tmm{}, [{} + {}]", const T, in(reg) from, in(reg) stride)
    }

    #[inline(always)]
    unsafe fn store<const T: u8>(to: *mut u32, stride: usize) {
        instruction!("tilestored [{} + {}], tmm{}", in(reg) to, in(reg) stride, const T)
    }

    #[inline(always)]
    unsafe fn multiply<const SUMS: u8, const LEFT: u8, const RIGHT: u8>(words: Words) {
        match words {
            Words::Pairs => {
                instruction!("tdpbf16ps tmm{}, tmm{}, tmm{}", const SUMS, const LEFT, const RIGHT)
            }
            Words::Bytes => {
                instruction!("tdpbusd tmm{}, tmm{}, tmm{}", const SUMS, const LEFT, const RIGHT)
            }
        }
    }
}

/// Four registers hold a square of sums, two its rows' operands and two its columns', so each load serves two products.
///
/// # Safety
/// As for [`Open::multiply`].
unsafe fn multiply<I: Instructions>(blocks: &Blocks) {
    let &Blocks { words, left, right, sums, sizes: [rows, columns, depth], resumes } = blocks;
    let at = |(start, stride): Grid, row: usize, column: usize| {
        start.wrapping_add(SIDE * (row * stride + column))
    };
    for row in (0..rows).step_by(2) {
        for column in (0..columns).step_by(2) {
            let (is_tall, is_wide) = (row + 1 < rows, column + 1 < columns);
            macro_rules! each_sum {
                (|$register:ident, $to:ident| $body:expr) => {
                    each_sum!(|$register, $to| $body, 0 true, 1 is_wide, 2 is_tall, 3 is_tall && is_wide)
                };
                (|$register:ident, $to:ident| $body:expr, $($number:literal $is_used:expr),*) => {$(
                    if $is_used {
                        const $register: u8 = $number;
                        let $to = at((sums.0, sums.1), row + $number / 2, column + ($number & 1)).cast_mut();
                        $body
                    }
                )*};
            }
            // SAFETY: the caller's promise, for blocks that lie within the sizes.
            unsafe {
                each_sum!(|T, to| if resumes {
                    I::load::<T>(to, 4 * sums.1)
                } else {
                    I::zero::<T>()
                });
                for term in 0..depth {
                    I::load::<4>(at(left, row, term), 4 * left.1);
                    I::load::<6>(at(right, term, column), 4 * right.1);
                    I::multiply::<0, 4, 6>(words);
                    if is_wide {
                        I::load::<7>(at(right, term, column + 1), 4 * right.1);
                        I::multiply::<1, 4, 7>(words);
                    }
                    if is_tall {
                        I::load::<5>(at(left, row + 1, term), 4 * left.1);
                        I::multiply::<2, 5, 6>(words);
                    }
                    if is_tall && is_wide {
                        I::multiply::<3, 5, 7>(words);
                    }
                }
                each_sum!(|T, to| I::store::<T>(to, 4 * sums.1));
            }
        }
    }
}

#[test]
fn the_check_of_the_hardware_passes_the_stand_in() {
    assert!(Amx::StandIn.is_right());
}

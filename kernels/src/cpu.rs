use crate::{pool::Pool, simd::Level};

/// An instruction set that the kernels are written for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Isa {
    /// Plain Rust, for any processor.
    Portable,
    /// Arm's NEON.
    Neon,
    /// That, with the dot-product extension.
    Dotprod,
    /// Those, with the instructions for bf16.
    Bfdot,
    /// AVX2 with FMA and F16C.
    Avx2,
    /// AVX-512 F, BW, DQ and VL.
    Avx512Bw,
    /// Those, with VNNI.
    Avx512,
    /// Those, with BF16, and AMX for bf16 and bytes.
    Amx,
}

impl Isa {
    /// Every one of this architecture, slowest first.
    #[cfg(not(target_arch = "aarch64"))]
    pub const ALL: [Isa; 5] = [Isa::Portable, Isa::Avx2, Isa::Avx512Bw, Isa::Avx512, Isa::Amx];
    /// Every one of this architecture, slowest first.
    #[cfg(target_arch = "aarch64")]
    pub const ALL: [Isa; 4] = [Isa::Portable, Isa::Neon, Isa::Dotprod, Isa::Bfdot];
    /// The last of those, which as a limit rules out none.
    pub const BEST: Isa = Isa::ALL[Isa::ALL.len() - 1];

    /// The name in lower case.
    pub const fn name(self) -> &'static str {
        match self {
            Isa::Portable => "portable",
            Isa::Neon => "neon",
            Isa::Dotprod => "dotprod",
            Isa::Bfdot => "bfdot",
            Isa::Avx2 => "avx2",
            Isa::Avx512Bw => "avx512bw",
            Isa::Avx512 => "avx512",
            Isa::Amx => "amx",
        }
    }
}

/// Runs kernels. Any number of threads may use one at a time.
///
/// A result depends on the instruction set, and never on the number of threads.
pub struct Cpu {
    pub(crate) level: Level,
    pub(crate) pool: Pool,
}

impl Cpu {
    /// Uses the best instruction set up to `limit` that this processor has. `threads` counts the
    /// caller; the others start when there is first enough work to share.
    pub fn new(limit: Isa, threads: usize) -> Cpu {
        Cpu { level: Level::best(limit), pool: Pool::new(threads) }
    }

    /// The instruction set in use.
    pub fn isa(&self) -> Isa {
        self.level.isa()
    }
}

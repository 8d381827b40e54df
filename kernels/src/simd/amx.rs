//! Products in Intel's matrix registers.
//!
//! Each of the eight holds 16 rows of 16 words. A word of an operand is a pair of bf16 or four bytes, just as
//! it is in a vector, so they read the same panels.

#[cfg(all(test, target_arch = "x86_64"))]
mod stand_in;
#[cfg(target_arch = "x86_64")]
mod x86;

#[cfg(target_arch = "x86_64")]
pub(crate) use self::x86::Amx;

/// The rows of a register, and the words in each.
pub(crate) const SIDE: usize = 16;

/// What a word of each operand holds.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Words {
    /// Two bf16. The sums are f32.
    Pairs,
    /// Four bytes, unsigned on the left and signed on the right. The sums are i32.
    Bytes,
}

/// Where a matrix of words starts, and the words from one row to the next.
pub(crate) type Grid = (*const u32, usize);

/// `left` times `right`.
#[derive(Clone, Copy)]
#[cfg_attr(not(target_arch = "x86_64"), expect(dead_code))]
pub(crate) struct Blocks {
    pub words: Words,
    pub left: Grid,
    pub right: Grid,
    pub sums: (*mut u32, usize),
    /// The rows, the columns and the words of each sum, all in units of [`SIDE`].
    pub sizes: [usize; 3],
    /// Whether to add to the sums that are there.
    pub resumes: bool,
}

/// No other architecture has them.
#[cfg(not(target_arch = "x86_64"))]
#[derive(Clone, Copy)]
pub(crate) struct Amx(std::convert::Infallible);

#[cfg(not(target_arch = "x86_64"))]
impl Amx {
    pub fn open(self) -> Amx {
        self
    }

    /// # Safety
    /// It cannot be called.
    pub unsafe fn multiply(&self, _: &Blocks) {}
}

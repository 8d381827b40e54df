//! The tensor cores. In every layout, lane `4 * group + member` has parts of row `group` on the left and of column `group` on the right.

use std::array::from_fn;

use half::f16;

use crate::Lanes;

#[derive(Clone, Copy)]
pub enum Factors {
    BF16,
    F16,
    TF32,
}

impl Factors {
    /// The two numbers in a register, or its one and a zero.
    fn numbers(self, word: u64) -> [f32; 2] {
        let halves = [word as u16, (word >> 16) as u16];
        match self {
            Factors::BF16 => halves.map(|it| f32::from_bits(u32::from(it) << 16)),
            Factors::F16 => halves.map(|it| f16::from_bits(it).to_f32()),
            Factors::TF32 => [f32::from_bits(word as u32 & !0x1fff), 0.0],
        }
    }
}

/// `mma`, given its four registers of the left factor, its two of the right, and its four terms.
pub fn multiply(factors: Factors, given: &[Lanes]) -> [Lanes; 4] {
    // A row or a column is eight words: one of each member's first register, and then of its second.
    let line = |group: usize, registers: [usize; 2]| -> [[f32; 2]; 8] {
        from_fn(|word| factors.numbers(given[registers[word / 4]][4 * group + word % 4]))
    };
    let rows: [_; 16] = from_fn(|row| line(row % 8, [row / 8, row / 8 + 2]));
    let columns: [_; 8] = from_fn(|column| line(column, [4, 5]));
    from_fn(|at| {
        from_fn(|lane| {
            let (row, column) = (&rows[lane / 4 + at / 2 * 8], &columns[lane % 4 * 2 + at % 2]);
            let terms = row.as_flattened().iter().zip(column.as_flattened());
            let sum =
                terms.fold(f32::from_bits(given[6 + at][lane] as u32), |sum, (a, b)| sum + a * b);
            sum.to_bits().into()
        })
    })
}

/// What `ldmatrix` gives each lane of a matrix of 8 by 8 halves.
pub fn fragment(rows: &[[u8; 16]], transposed: bool) -> Lanes {
    let half = |row: usize, column: usize| {
        u64::from(u16::from_le_bytes([rows[row][2 * column], rows[row][2 * column + 1]]))
    };
    from_fn(|lane| {
        let (group, first) = (lane / 4, lane % 4 * 2);
        match transposed {
            false => half(group, first) | half(group, first + 1) << 16,
            true => half(first, group) | half(first + 1, group) << 16,
        }
    })
}

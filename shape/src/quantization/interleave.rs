//! The layout in which devices hold quantized weights: the blocks of 16 rows, interleaved.

use super::{Quantization, planar};
use crate::{AlignedBytes, Array, DType, Error, Shape};

const ROWS: usize = Quantization::INTERLEAVED_ROWS;
/// No block has more bytes.
const LARGEST: usize = 256;

impl Quantization {
    /// The number of rows whose blocks [`interleave`](Self::interleave) puts together.
    pub const INTERLEAVED_ROWS: usize = 16;

    /// The shape of the interleaved bytes that hold `logical`:
    /// `u8[leading sizes..., groups of rows, blocks, bytes of 16 blocks]`. A vector is one row.
    pub fn interleaved_shape(self, logical: &Shape) -> Result<Shape, Error> {
        let mut sizes: Vec<usize> = self.storage_shape(logical)?.sizes().collect();
        if logical.rank() == 1 {
            sizes.insert(0, 1);
        }
        if let [.., rows, _, bytes] = &mut sizes[..] {
            (*rows, *bytes) = (rows.div_ceil(ROWS), self.planar_size() * ROWS);
        }
        let shape = Shape::new(DType::U8, sizes);
        shape.validate()?;
        Ok(shape)
    }

    /// Rearranges `blocks` so that one vector load serves 16 rows. No value changes.
    ///
    /// An interleaved block has each 16-bit scale for all 16 rows, then the first four of each row's other
    /// bytes, then the next four of each, and so on. Rows of zeros fill the last group of each matrix.
    pub fn interleave(self, logical: &Shape, blocks: &[u8]) -> Result<Array, Error> {
        let (plain, shape) = (self.storage_shape(logical)?, self.interleaved_shape(logical)?);
        if blocks.len() != plain.byte_size() {
            return Err(Error::ByteCount { shape: plain, got: blocks.len() });
        }
        let (planes, blocks_in_row) = (self.planes(), plain.dim(-2)?);
        let mut out = AlignedBytes::zeroed(shape.byte_size())?;
        let (size, mut room) = (self.planar_size(), [0; LARGEST]);
        let (row_size, format, stored) = (blocks_in_row * size, self.format(), self.block_size());
        for (index, row) in blocks.chunks_exact((blocks_in_row * stored).max(1)).enumerate() {
            let (group, lane) = place(logical, index);
            let group = &mut out[group * ROWS * row_size..][..ROWS * row_size];
            for (block, group) in row.chunks_exact(stored).zip(group.chunks_exact_mut(ROWS * size))
            {
                let block = planar::from_stored(format, block, &mut room[..size]);
                let (halves, words) = block.split_at(2 * planes.halves);
                let (first, rest) = group.split_at_mut(ROWS * halves.len());
                scatter::<2>(halves, first, lane);
                scatter::<4>(words, rest, lane);
            }
        }
        Array::from_bytes(shape, out)
    }

    /// Expands [interleaved](Self::interleave) blocks into an f32 array with the axes of `logical`.
    pub fn decode_interleaved(self, logical: &Shape, interleaved: &[u8]) -> Result<Array, Error> {
        let (shape, stored) = (logical.with_dtype(DType::F32), self.interleaved_shape(logical)?);
        if interleaved.len() != stored.byte_size() {
            return Err(Error::ByteCount { shape: stored, got: interleaved.len() });
        }
        let mut out = AlignedBytes::zeroed(shape.byte_size())?;
        let group_size = stored.dim(-2)? * stored.dim(-1)?;
        let rows = bytemuck::cast_slice_mut(&mut out).chunks_exact_mut(shape.dim(-1)?.max(1));
        for (index, row) in rows.enumerate() {
            let (group, lane) = place(logical, index);
            self.decode_lane(&interleaved[group * group_size..][..group_size], lane, row);
        }
        Array::from_bytes(shape, out)
    }

    /// Expands one of the 16 rows of a group.
    #[doc(hidden)]
    pub fn decode_lane(self, group: &[u8], lane: usize, out: &mut [f32]) {
        let (halves, size, mut room) = (self.planes().halves, self.planar_size(), [0; LARGEST]);
        for (group, out) in group.chunks_exact(ROWS * size).zip(out.chunks_mut(self.block_len())) {
            let (first, rest) = room[..size].split_at_mut(2 * halves);
            gather::<2>(group, lane, first);
            gather::<4>(&group[2 * halves * ROWS..], lane, rest);
            planar::decode(self.planes(), &room[..size], out);
        }
    }
}

/// The group and the lane of the row with this index among those of all matrices.
fn place(logical: &Shape, index: usize) -> (usize, usize) {
    let rows = logical.dim(-2).unwrap_or(1);
    (index / rows * rows.div_ceil(ROWS) + index % rows / ROWS, index % rows % ROWS)
}

fn scatter<const N: usize>(row: &[u8], lines: &mut [u8], lane: usize) {
    let lines = lines.as_chunks_mut::<N>().0.chunks_exact_mut(ROWS);
    lines.zip(row.as_chunks().0).for_each(|(line, item)| line[lane] = *item);
}

fn gather<const N: usize>(lines: &[u8], lane: usize, row: &mut [u8]) {
    let lines = lines.as_chunks::<N>().0.chunks_exact(ROWS);
    lines.zip(row.as_chunks_mut().0).for_each(|(line, item)| *item = line[lane]);
}

#[test]
fn rows_are_interleaved_four_bytes_at_a_time() {
    let blocks: Vec<u8> = (0..2 * 2 * 18).collect();
    let interleaved =
        Quantization::Q4_0.interleave(&crate::shape![2, 2, 32; f32], &blocks).unwrap();
    assert_eq!(interleaved.shape(), &crate::shape![2, 1, 1, 288; u8]);
    let second = &interleaved.bytes()[288..];
    assert_eq!(second[..6], [36, 37, 54, 55, 0, 0]);
    assert_eq!(second[32..42], [38, 39, 40, 41, 56, 57, 58, 59, 0, 0]);
    assert_eq!(second[224..232], [50, 51, 52, 53, 68, 69, 70, 71]);
}

#[test]
fn interleaving_keeps_every_bit_of_every_value() {
    let logical = crate::shape![2, 19, 512; f32];
    for format in Quantization::ALL {
        let len = format.storage_shape(&logical).unwrap().len() as u32;
        let blocks: Vec<u8> = (0..len)
            .map(|at| (at.wrapping_mul(at).wrapping_mul(2_654_435_761) >> 24) as u8)
            .collect();
        let interleaved = format.interleave(&logical, &blocks).unwrap();
        let [got, expected] = [
            format.decode_interleaved(&logical, interleaved.bytes()),
            format.decode(&logical, &blocks),
        ]
        .map(|array| array.unwrap().to_vec::<f32>().unwrap());
        let same = |(a, b): (&f32, &f32)| a.to_bits() == b.to_bits() || a.is_nan() && b.is_nan();
        assert!(got.iter().zip(&expected).all(same), "{format}");
        assert!(format.decode_interleaved(&logical, &interleaved.bytes()[1..]).is_err());
    }
}

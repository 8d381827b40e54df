//! The portable decoding of quantized weights, whose blocks are interleaved.

use zmlc_runtime::{
    DType, Dim, Shape,
    shapes::{Codes, Field, Planes, Quantization, Steps},
};

use crate::{
    Tensor,
    error::Fault,
    ir::Composite,
    tensor::{Origin, Weight},
    trace::{site::op, state},
};

const ROWS: usize = Quantization::INTERLEAVED_ROWS;

impl Tensor {
    /// The bytes of a quantized weight, and their format.
    pub(crate) fn blocks(self) -> Result<Option<(Tensor, Quantization)>, Fault> {
        let Origin::Blocks(weight, format) = self.origin else { return Ok(None) };
        // Groups of rows and blocks of columns keep the names of the rows and the columns.
        let stored = format.interleaved_shape(self.shape)?;
        let names =
            [None].into_iter().chain(self.shape.dims().iter().rev().map(Dim::name)).chain([None]);
        let mut dims: Vec<Dim> =
            stored.dims().iter().rev().zip(names).map(|(dim, name)| dim.with_name(name)).collect();
        dims.reverse();
        Ok(Some((
            Tensor::described(
                Shape::new(DType::U8, dims),
                Origin::Weight(Weight { blocks: Some(format), ..weight }),
            ),
            format,
        )))
    }

    /// The same values, with the ops that decode a quantized weight recorded.
    pub(crate) fn decoded(self) -> Tensor {
        let Origin::Blocks(weight, _) = self.origin else { return self };
        op("decode", &[self], || {
            if let Some(known) = state::with(|trace| Ok(trace.decoded()?.get(&weight).copied()))?
                && known.shape.same_type(self.shape)
            {
                return Ok(known.relabelled(self.shape.clone()));
            }
            let Some((bytes, format)) = self.blocks()? else { return Ok(self) };
            let values = values_of(bytes, format, self.shape.clone())?;
            state::with(|trace| Ok(trace.decoded()?.insert(weight, values))).map(|_| values)
        })
    }

    /// The item of the first axis at a run-time `index`. Of a stack of quantized matrices, it decodes only that one.
    pub(crate) fn picked(self, index: Tensor) -> Tensor {
        op("pick", &[self, index], || {
            let item = |stack: Tensor| stack.dynamic_slice(0, index, 1).squeeze(0);
            match self.blocks()?.filter(|_| self.rank() > 2) {
                Some((bytes, format)) => {
                    values_of(item(bytes), format, Shape::new(DType::F32, &self.shape.dims()[1..]))
                }
                None => Ok(item(self)),
            }
        })
    }

    /// [`take`](Tensor::take) of a quantized matrix's rows, which decodes only those. `ids` must lie within it.
    pub(crate) fn take_rows(
        self,
        bytes: Tensor,
        format: Quantization,
        ids: Tensor,
    ) -> Result<Tensor, Fault> {
        let (flat, bytes) = (ids.flatten(), bytes.unnamed());
        let parts = deinterleave(format, bytes.take(0, flat / ROWS)).map(|part| {
            let lanes = (flat % ROWS)
                .spread(&[0], &[part.dim(0), 1, part.dim(2), part.dim(3)].map(Into::into))?;
            Ok::<_, Fault>(part.take_along(1, lanes))
        });
        let [scales, values] = parts;
        let dims = ids.shape.dims().iter().chain(self.shape.dims().last());
        decode(format, [scales?, values?]).reshaped(Shape::new(DType::F32, dims))
    }
}

/// What `bytes` hold, which has `shape`.
fn values_of(bytes: Tensor, format: Quantization, shape: Shape) -> Result<Tensor, Fault> {
    let sizes: Vec<usize> = bytes.shape.sizes().collect();
    let (matrices, groups) = (sizes[..sizes.len() - 3].iter().product::<usize>(), bytes.dim(-3));
    let interleaved = bytes.reshape([matrices * groups, bytes.dim(-2), bytes.dim(-1)]);
    let rows = decode(format, deinterleave(format, interleaved));
    let padded = rows.reshape([matrices, groups * ROWS, shape.dim(-1)?]);
    let values = padded.slice(1, ..shape.dim(-2).unwrap_or(1)).reshaped(shape)?;
    values.stands_for(Composite::Decode(format), &[bytes])
}

/// From `[group, block, byte]` to the bytes of the 16-bit scales and the other ones, each as `[group, row, block, byte]`.
fn deinterleave(format: Quantization, interleaved: Tensor) -> [Tensor; 2] {
    let ([groups, blocks], split) =
        ([0, 1].map(|axis| interleaved.dim(axis)), 2 * ROWS * format.planes().halves);
    // No array is empty, though a format may lack such scales.
    [(interleaved.slice(2, ..split.max(2 * ROWS)), 2), (interleaved.slice(2, split..), 4)].map(
        |(part, size)| {
            let lines = part.dim(2) / ROWS / size;
            let rows = part.reshape([groups, blocks, lines, ROWS, size]).move_axis(3, 1);
            rows.reshape([groups, ROWS, blocks, size * lines])
        },
    )
}

/// The values of blocks, in the order of their last axes. The float operations are GGML's.
fn decode(format: Quantization, [halves, rest]: [Tensor; 2]) -> Tensor {
    let (planes, outer) = (format.planes(), [0, 1, 2].map(|axis| rest.dim(axis)));
    let with = |tensor: Tensor, inner: [usize; 2]| tensor.reshape(outer.into_iter().chain(inner));
    let runs = format.block_len() / 32;
    let words = with(rest.slice(-1, planes.scales..), [runs, 4 * planes.bits]);
    let codes = planes.each().map(|plane| {
        let fours = (0..8)
            .map(|four| joined(&[plane.field(four)], |at| words.slice(-1, 4 * at..4 * at + 4)));
        let bits = match plane.bits {
            8 => words,
            4 => Tensor::concat([words.slice(-1, ..16) & 15, words.slice(-1, ..16) >> 4], -1),
            _ => Tensor::concat(fours, -1),
        };
        if plane.up > 0 { bits << plane.up } else { bits }
    });
    let numbers =
        numbers(planes, codes.reduce(|low, high| low | high).expect("a code has some bits"));
    let spans = if planes.is_halved() { 2 * runs } else { runs };
    let numbers = with(numbers, [spans, format.block_len() / spans]);

    let each = |values: Tensor| with(values, [values.dim(-1), 1]).convert(DType::F32);
    let scale =
        |at: usize, dtype| each(with(halves.slice(-1, 2 * at..2 * at + 2), [1, 2]).bitcast(dtype));
    let (half, small) = (|at: usize| scale(at, DType::F16), || rest.slice(-1, ..planes.scales));
    let word =
        |mask: u32| each((with(small(), [1, 4]).bitcast(DType::U32) & mask).bitcast(DType::F32));
    match planes.steps {
        Steps::One => numbers * half(0),
        Steps::Wide => numbers * scale(0, DType::BF16),
        Steps::Word => numbers * word(!0),
        Steps::Zeroed => (numbers - each(rest.slice(-1, ..1))) * word(!255),
        Steps::Shifted => numbers * half(0) + half(1),
        Steps::Signed => half(0) * each(small().bitcast(DType::I8)) * numbers,
        Steps::Nibbles => half(0) * each(small() & 15) * numbers - half(1) * each(small() >> 4),
        Steps::WithMinima(sides) => {
            let [steps, minima] = [0, 1].map(|side: usize| {
                let fours =
                    sides[side].map(|it| joined(it, |at| rest.slice(-1, 4 * at..4 * at + 4)));
                half(side) * each(Tensor::concat(fours, -1))
            });
            steps * numbers - minima
        }
    }
}

/// The bytes that these fields give, of the words of a block's small scales.
pub(crate) fn joined(fields: &[Field], word: impl Fn(usize) -> Tensor) -> Tensor {
    let part = |&Field { word: at, shift, mask }: &Field| {
        (if shift > 0 { word(at) >> shift } else { word(at) }) & mask
    };
    fields.iter().map(part).reduce(|all, part| all | part).expect("a number has some bits")
}

/// What codes stand for, as f32, by elementwise ops alone.
pub(crate) fn numbers(planes: Planes, codes: Tensor) -> Tensor {
    match planes.codes {
        Codes::Unsigned => codes.convert(DType::F32),
        Codes::Centred => codes.convert(DType::F32) - (1 << (planes.bits - 1)),
        Codes::Signed => codes.bitcast(DType::I8).convert(DType::F32),
        Codes::Fp8 => codes.bitcast(DType::F8E4M3FN).convert(DType::F32),
        Codes::Table(table) => {
            let word = |at: usize| {
                Tensor::scalar(
                    u32::from_le_bytes(std::array::from_fn(|i| {
                        table[4 * at + i].cast_unsigned() ^ 128
                    })),
                    DType::U32,
                )
            };
            let words = (0..3)
                .rev()
                .fold(word(3), |later, at| codes.lt(4 * at + 4).select(word(at), later));
            let entries = words >> ((codes & 3) << 3).convert(DType::U32) & 255;
            entries.convert(DType::F32) - 128
        }
    }
}

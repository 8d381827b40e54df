//! The portable decoding of quantized weights, whose blocks are interleaved.

use zmlc_runtime::{
    DType, Dim, Shape,
    shapes::{Field, Planes, Quantization, Steps},
};

use crate::{
    Tensor,
    error::{Fault, refuse},
    ir::Composite,
    tensor::Origin,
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
        Ok(Some((Tensor::described(Shape::new(DType::U8, dims), Origin::Weight(weight)), format)))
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
        let parts = deinterleave(format, bytes.take(0, flat / ROWS))?.map(|part| {
            let lanes = (flat % ROWS)
                .spread(&[0], &[part.dim(0), 1, part.dim(2), part.dim(3)].map(Into::into))?;
            Ok::<_, Fault>(part.take_along(1, lanes))
        });
        let [scales, values] = parts;
        let dims = ids.shape.dims().iter().chain(self.shape.dims().last());
        decode(format, [scales?, values?])?.reshaped(Shape::new(DType::F32, dims))
    }
}

/// What `bytes` hold, which has `shape`.
fn values_of(bytes: Tensor, format: Quantization, shape: Shape) -> Result<Tensor, Fault> {
    let sizes: Vec<usize> = bytes.shape.sizes().collect();
    let (matrices, groups) = (sizes[..sizes.len() - 3].iter().product::<usize>(), bytes.dim(-3));
    let interleaved = bytes.reshape([matrices * groups, bytes.dim(-2), bytes.dim(-1)]);
    let rows = decode(format, deinterleave(format, interleaved)?)?;
    let padded = rows.reshape([matrices, groups * ROWS, shape.dim(-1)?]);
    let values = padded.slice(1, ..shape.dim(-2).unwrap_or(1)).reshaped(shape)?;
    values.stands_for(Composite::Decode(format), &[bytes])
}

fn planes(format: Quantization) -> Result<Planes, Fault> {
    let Some(planes) = format.planes() else { refuse!("programs cannot read {format} blocks") };
    Ok(planes)
}

/// From `[group, block, byte]` to the bytes of the f16 scales and the other ones, each as `[group, row, block, byte]`.
fn deinterleave(format: Quantization, interleaved: Tensor) -> Result<[Tensor; 2], Fault> {
    let ([groups, blocks], split) =
        ([0, 1].map(|axis| interleaved.dim(axis)), 2 * ROWS * planes(format)?.halves);
    Ok([(interleaved.slice(2, ..split), 2), (interleaved.slice(2, split..), 4)].map(
        |(part, size)| {
            let lines = part.dim(2) / ROWS / size;
            let rows = part.reshape([groups, blocks, lines, ROWS, size]).move_axis(3, 1);
            rows.reshape([groups, ROWS, blocks, size * lines])
        },
    ))
}

/// The values of blocks, in the order of their last axes. The float operations are GGML's.
fn decode(format: Quantization, [halves, rest]: [Tensor; 2]) -> Result<Tensor, Fault> {
    let (planes, outer) = (planes(format)?, [0, 1, 2].map(|axis| rest.dim(axis)));
    let with = |tensor: Tensor, inner: [usize; 2]| tensor.reshape(outer.into_iter().chain(inner));
    let (small, runs) = (rest.slice(-1, ..planes.scales), format.block_len() / 32);
    let codes = codes(planes, with(rest.slice(-1, planes.scales..), [runs, 4 * planes.bits]));
    let halves = with(halves, [planes.halves, 2]).bitcast(DType::F16).convert(DType::F32);
    let scale = |index: usize| with(halves.slice(-1, index..index + 1), [1, 1]);
    let middle = 1 << (planes.bits - 1);
    Ok(match planes.steps {
        Steps::Halved => {
            let steps =
                scale(0) * with(small.bitcast(DType::I8), [2 * runs, 1]).convert(DType::F32);
            steps * (with(codes, [2 * runs, 16]) - middle)
        }
        Steps::WithMinima(sides) => {
            let [steps, minima] = [0, 1].map(|side: usize| {
                let fours =
                    sides[side].map(|it| joined(it, |at| small.slice(-1, 4 * at..4 * at + 4)));
                scale(side) * with(Tensor::concat(fours, -1), [runs, 1]).convert(DType::F32)
            });
            steps * codes - minima
        }
        _ if planes.bits == 8 => codes * scale(0),
        _ => (codes - middle) * scale(0),
    })
}

/// The bytes that these fields give, of the words of a block's small scales.
pub(crate) fn joined(fields: &[Field], word: impl Fn(usize) -> Tensor) -> Tensor {
    let part = |&Field { word: at, shift, mask }: &Field| {
        (if shift > 0 { word(at) >> shift } else { word(at) }) & mask
    };
    fields.iter().map(part).reduce(|all, part| all | part).expect("a number has some bits")
}

/// From the bytes of each run to its 32 codes, as f32.
fn codes(planes: Planes, runs: Tensor) -> Tensor {
    if planes.bits == 8 {
        return runs.bitcast(DType::I8).convert(DType::F32);
    }
    let nibbles = runs.slice(-1, ..16);
    let low = Tensor::concat([nibbles & 15, nibbles >> 4], -1);
    if planes.bits == 4 {
        return low.convert(DType::F32);
    }
    let further = (0..8).map(|four| planes.further(four)).map(|(word, bit)| {
        (runs.slice(-1, 4 * word..4 * word + 4) >> bit) & ((1 << (planes.bits - 4)) - 1)
    });
    (low | Tensor::concat(further, -1) << 4).convert(DType::F32)
}

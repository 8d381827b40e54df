//! Float windows over images of bytes. Each strip of rows is widened, computed and stored while it is in the cache.

use zmlc_kernel_abi::{ConvLayout, PoolLayout};

use super::{Stage, chain::strip, check_slides};
use crate::{
    Cpu, Misfit, Out, OutBytes, Scaling, Tail, fits,
    integer::{Room, Rows},
    panel::part,
    pool::Pool,
    scratch::{Scratch, Use},
    simd::{Integers, dispatch_floats, vectorized},
    volume,
};

/// The floats that a strip should read and make, if the threads then have enough of them.
const STRIP: usize = 48 << 10;
const STRIPS: usize = 4;
/// The floats that the steps after it take at a time, which stay in the first-level cache.
const PIECE: usize = 4096;

/// What is made of each window. Neither may spread its rows, and a convolution may add no array.
#[derive(Debug, Clone, Copy)]
#[allow(missing_docs)]
pub enum FloatWindow<'a> {
    Conv(Stage<'a>),
    Pool(PoolLayout),
}

impl Cpu {
    /// Slides `window` over the values of dense bytes.
    pub fn slide_over_bytes(
        &self,
        window: &FloatWindow<'_>,
        (input, scaling): (&[u8], Scaling),
        tail: &Tail<'_>,
        out: OutBytes<'_>,
    ) -> Result<(), Misfit> {
        let len = out.0.len() / tail.size();
        let (images, [down, across], channels) = match window {
            FloatWindow::Conv(stage @ Stage { layout, finish, .. }) => {
                stage.check(input.len(), len)?;
                fits(layout.runs_in_strips() && layout.is_dense(), "layout")?;
                fits(finish.before.or(finish.after).is_none(), "residual")?;
                (layout.images, layout.slides, [layout.input_sizes()[3], layout.filter.sizes[0]])
            }
            &FloatWindow::Pool(PoolLayout { images, slides, channels, .. }) => {
                check_slides(images, &slides, channels, len)?;
                fits(slides[0].spread == 1, "layout")?;
                (images, slides, [channels; 2])
            }
        };
        let rows = [volume([across.inputs, channels[0]]), across.outputs * channels[1]];
        fits(input.len() == volume([images, down.inputs, rows[0]]), "input")?;
        tail.check(len)?;
        let (room, alone) =
            (&Room::new(out, len, tail.size())?, Cpu { pool: Pool::new(1), ..*self });

        let share = (images * down.outputs).div_ceil(STRIPS * self.pool.threads());
        let height = (STRIP / (rows[0] * down.stride + rows[1])).min(share).max(2);
        let (strips, work) =
            (down.outputs.div_ceil(height), volume([len, down.taps, across.taps, 4]));
        self.pool.for_each(images * strips, work, |task| {
            let (image, made) = (task / strips, part(down.outputs, strips, task % strips));
            let (read, slide) = strip(down, &made);
            let bytes =
                &input[(image * down.inputs + read.start) * rows[0]..][..read.len() * rows[0]];
            let (mut scratch, len) = (Scratch::take(Use::Job), made.len() * rows[1]);
            let [wide, values] =
                scratch.floats([bytes.len(), len].map(|it| it.next_multiple_of(16)));
            dispatch_floats!(self.level, |s| widen(s, (bytes, scaling), wide));
            let (wide, slides, out) =
                (&wide[..bytes.len()], [slide, across], Out::from(&mut values[..len]));
            match *window {
                FloatWindow::Conv(stage) => {
                    let layout = ConvLayout { images: 1, slides, ..stage.layout };
                    Stage { layout, ..stage }.run(&alone, wide, &out);
                }
                FloatWindow::Pool(layout) => {
                    alone.run_pool(&PoolLayout { images: 1, slides, ..layout }, wide, &out)
                }
            }
            let start = (image * down.outputs + made.start) * rows[1];
            for at in (0..len).step_by(PIECE) {
                let (piece, first) = (PIECE.min(len - at), start + at);
                for (skip, sides) in [(0, [piece / 16, 16]), (piece / 16 * 16, [1, piece % 16])] {
                    let values = values[at + skip..].as_mut_ptr();
                    let rows = Rows { values, sides, first: first + skip, strides: [16; 2] };
                    // SAFETY: the tail was checked, and no other task has these rows of this image.
                    dispatch_floats!(self.level, |s| unsafe { tail.finish(s, rows, room) });
                }
            }
        });
        Ok(())
    }
}

/// `wide` has room for whole vectors.
fn widen<S: Integers>(s: S, (bytes, scaling): (&[u8], Scaling), wide: &mut [f32]) {
    assert!(wide.len() >= bytes.len().next_multiple_of(S::LANES));
    // SAFETY: each vector starts among the bytes, and has room.
    vectorized!(s, unsafe {
        let (from, len, to, scaling) = (bytes.as_ptr(), bytes.len(), wide.as_mut_ptr(), scaling);
        let whole = len - len % S::LANES;
        for at in (0..whole).step_by(S::LANES) {
            s.store(to.add(at), scaling.load(s, from.add(at), S::LANES));
        }
        if whole < len {
            s.store(to.add(whole), scaling.load(s, from.add(whole), len - whole));
        }
    })
}

//! Float windows over images of bytes. Each strip of rows is widened, computed and stored while it is in the cache.

use std::mem::MaybeUninit;

use zmlc_kernel_abi::{ConvLayout, PoolLayout};

use super::{Stage, chain::strip, check_slides};
use crate::{
    Cpu, Misfit, Out, Scaling, Tail, fits,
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
const PIECE: usize = 2048;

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
        out: &mut [MaybeUninit<u8>],
    ) -> Result<(), Misfit> {
        let len = out.len() / tail.size();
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
                let (values, sides) = (values[at..].as_mut_ptr(), [1, PIECE.min(len - at)]);
                let rows = Rows { values, sides, first: start + at, strides: [0; 2] };
                // SAFETY: the tail was checked, and no other task has these rows of this image.
                dispatch_floats!(self.level, |s| unsafe { tail.finish(s, rows, room) });
            }
        });
        Ok(())
    }
}

/// `wide` has room for whole vectors.
fn widen<S: Integers>(s: S, (bytes, scaling): (&[u8], Scaling), wide: &mut [f32]) {
    vectorized!(s, {
        for (at, to) in (0..bytes.len()).step_by(S::LANES).zip(wide.chunks_exact_mut(S::LANES)) {
            // SAFETY: that many bytes are left.
            s.write(to, unsafe { scaling.load(s, bytes.as_ptr().add(at), bytes.len() - at) });
        }
    })
}

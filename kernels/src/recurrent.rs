//! All steps of a recurrent layer. A thread has the same columns of every gate in each step, so its weights stay in its cache.

use std::ops::Range;

use zmlc_kernel_abi::{Cell, Method, RecurrentCall};

use crate::{
    Activation, Cpu, Finish, Floats, Misfit, Out,
    activation::{activate, tanh},
    conv::check_filter,
    fits,
    panel::{
        Panels, Product, Terms,
        narrow::{Lines, pair_up},
        part, rows_at,
        tile::ROWS,
    },
    scratch::{Scratch, Use},
    simd::{Simd, dispatch_floats, vectorized},
    volume,
};

/// The most sequences in a unit of work.
const BAND: usize = 48;

/// The operands of a [`RecurrentCall`]. Only a cell that has a memory has its first value.
#[derive(Debug, Clone, Copy)]
#[allow(missing_docs)]
pub struct Recurrence<'a> {
    pub call: RecurrentCall,
    pub inputs: &'a [f32],
    pub weights: &'a [f32],
    pub bias: &'a [f32],
    pub hidden: &'a [f32],
    pub memory: &'a [f32],
}

impl Cpu {
    /// Gives the hidden state after each step, and then any last memory.
    pub fn recur<'a>(&self, layer: &Recurrence<'_>, out: impl Into<Out<'a>>) -> Result<(), Misfit> {
        let (call @ RecurrentCall { cell, sizes: [steps, batch, width], method }, out) =
            (layer.call, &out.into());
        let (filter, state) = (call.filter(), volume([batch, width]));
        check_filter(&filter)?;
        fits(
            matches!(method, Method::Direct | Method::BF16)
                && layer.weights.len() == filter.packed_len(),
            "matrix",
        )?;
        fits(
            steps.min(batch) > 0 && layer.inputs.len() == volume([steps, state, cell.gates()]),
            "input",
        )?;
        fits(layer.bias.len() == filter.sizes[0], "bias")?;
        fits(
            layer.hidden.len() == state && layer.memory.len() == state * cell.memories(),
            "state",
        )?;
        fits(out.len() == (steps + cell.memories()) * state, "output")?;
        // SAFETY: no task has begun.
        unsafe { out.part(steps * state, layer.memory.len()) }.write_copy_of_slice(layer.memory);
        dispatch_floats!(self.level, |s| layer.run(s, self, out));
        Ok(())
    }
}

impl Recurrence<'_> {
    fn run<S: Simd>(&self, s: S, cpu: &Cpu, out: &Out<'_>) {
        let RecurrentCall { cell, sizes: [steps, batch, width], method } = self.call;
        let (stored, gates) = (Lines::new(s, method == Method::BF16), cell.gates());
        let (lines, state, size) = (stored.count(width), batch * width, self.weights.len() / gates);
        let (mut terms, bands, panels) =
            (Terms::plain::<S>(lines), batch.div_ceil(BAND), width.div_ceil(S::PANEL));
        terms.are_cached = batch <= ROWS;
        let terms = &terms;
        cpu.pool.in_lockstep(
            [steps, panels * bands],
            volume([state, width, gates]),
            |step, units| {
                let mut hidden = match step {
                    0 => self.hidden,
                    // SAFETY: the step before has written these, and nothing writes them again.
                    _ => unsafe {
                        std::slice::from_raw_parts(out.start().add((step - 1) * state), state)
                    },
                };
                let (before, mut scratch) = (hidden, Scratch::take(Use::Task));
                let [sums, pairs] = scratch.floats([BAND * gates * S::PANEL, state / 2]);
                if stored == Lines::Paired {
                    pair_up(s, hidden, pairs);
                    hidden = pairs;
                }
                let mut room = [[0; 2]; BAND];
                // Going back and forth, it starts with the weights that it read last.
                for at in 0..units.len() {
                    let unit = if step % 2 == 0 { units.start + at } else { units.end - 1 - at };
                    let (panel, rows) = (unit / bands, part(batch, bands, unit % bands));
                    let input = &hidden[rows.start * lines..];
                    let places = rows_at(&mut room, 0..rows.len(), [lines, gates * S::PANEL]);
                    let all = Panels { values: self.weights, lines, columns: width, stored };
                    let (start, columns, _) = all.panel::<S>(panel);
                    for gate in 0..gates {
                        let values = &self.weights[gate * size + start..];
                        let weights = Panels { values, columns: columns.len(), ..all };
                        let bias = Some(Floats::F32(&self.bias[gate * width + columns.start..]));
                        let (out, finish) = (
                            &Out::from(&mut sums[gate * S::PANEL..]),
                            Finish { bias, ..Finish::default() },
                        );
                        // SAFETY: the scratch memory is this thread's own.
                        unsafe {
                            Product { input, terms, weights, out, column: 0, finish }.run(
                                s,
                                places,
                                0..1,
                            )
                        };
                    }
                    // SAFETY: no other unit has both these rows and these columns.
                    vectorized!(s, unsafe {
                        self.advance(s, step, [rows, columns], (sums, before), out)
                    });
                }
            },
        );
    }

    /// `sums` has a panel for each gate of each row.
    ///
    /// # Safety
    /// Nothing else may use these rows and columns of this step's state, or of the memory.
    #[inline(always)]
    unsafe fn advance<S: Simd>(
        &self,
        s: S,
        step: usize,
        [rows, columns]: [Range<usize>; 2],
        (sums, before): (&[f32], &[f32]),
        out: &Out<'_>,
    ) {
        let RecurrentCall { cell, sizes: [steps, batch, width], .. } = self.call;
        for (row, sums) in rows.zip(sums.chunks(cell.gates() * S::PANEL)) {
            let inputs = &self.inputs[(step * batch + row) * cell.gates() * width..];
            for column in columns.clone().step_by(S::LANES) {
                let (at, count) = (row * width + column, columns.end - column);
                macro_rules! gate {
                    ($gate:literal) => {
                        s.add(gate!(input $gate), gate!(product $gate))
                    };
                    (input $gate:literal) => {
                        s.read(&inputs[$gate * width + column..])
                    };
                    (product $gate:literal) => {
                        s.read(&sums[$gate * S::PANEL + column - columns.start..])
                    };
                    (share $gate:literal) => {
                        activate(s, Activation::Sigmoid, gate!($gate))
                    };
                }
                // SAFETY: the caller's promise, and the output was checked.
                unsafe {
                    let hidden = match cell {
                        Cell::Plain => tanh(s, gate!(0)),
                        Cell::Gru => {
                            let (kept, fresh) = (
                                gate!(share 0),
                                s.fma(gate!(share 1), gate!(product 2), gate!(input 2)),
                            );
                            s.fma(
                                s.sub(s.splat(1.0), kept),
                                tanh(s, fresh),
                                s.mul(kept, s.read(&before[at..])),
                            )
                        }
                        Cell::Lstm => {
                            let memory = out.start().add(steps * batch * width + at);
                            let kept = s.mul(gate!(share 2), s.load_some(memory, count));
                            let next = s.fma(gate!(share 0), tanh(s, gate!(3)), kept);
                            s.store_some(memory, count, next);
                            s.mul(gate!(share 1), tanh(s, next))
                        }
                    };
                    s.store_some(out.start().add(step * batch * width + at), count, hidden);
                }
            }
        }
    }
}

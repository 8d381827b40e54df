//! Recurrent layers, against loops over the definition of each cell.

use zmlc_kernel_abi::{Cell, Method, PackCall, RecurrentCall};

use super::*;

proptest! {
    #![proptest_config(ProptestConfig { cases: 60, failure_persistence: None, ..Default::default() })]

    #[test]
    fn recurrent_layers(
        seed: u64,
        cell in prop::sample::select(&[Cell::Plain, Cell::Gru, Cell::Lstm][..]),
        steps in sizes(&[1, 35], 6),
        batch in sizes(&[1, 7, 50], 4),
        width in sizes(&[16, 66, 200], 40),
        narrow: bool,
    ) {
        let (rng, gates, batch) = (&mut Rng::with_seed(seed), cell.gates(), batch.min(4000 / width));
        let (method, state) = (if narrow && width % 2 == 0 { Method::BF16 } else { Method::Direct }, batch * width);
        let matrix = narrowed(random(rng, gates * width * width, (width as f32).sqrt().recip()));
        let [inputs, bias, hidden, memory] = [steps * state * gates, gates * width, state, state * cell.memories()].map(|len| random(rng, len, 1.0));

        let wide = |values: &[f32]| Vec::from_iter(values.iter().copied().map(f64::from));
        let (mut expected, mut before, mut kept) = (Vec::new(), wide(&hidden), wide(&memory));
        for step in 0..steps {
            let next = |at: usize| {
                let (row, column) = (at / width, at % width);
                let input = |gate: usize| f64::from(inputs[((step * batch + row) * gates + gate) * width + column]);
                let product = |gate: usize| {
                    let terms = matrix[(gate * width + column) * width..][..width].iter().zip(&before[row * width..]);
                    terms.map(|(&weight, x)| f64::from(weight) * x).sum::<f64>() + f64::from(bias[gate * width + column])
                };
                let share = |gate: usize| activate(Activation::Sigmoid, input(gate) + product(gate));
                match cell {
                    Cell::Plain => (input(0) + product(0)).tanh(),
                    Cell::Gru => (1.0 - share(0)) * (input(2) + share(1) * product(2)).tanh() + share(0) * before[at],
                    Cell::Lstm => {
                        kept[at] = share(2) * kept[at] + share(0) * (input(3) + product(3)).tanh();
                        share(1) * kept[at].tanh()
                    }
                }
            };
            before = (0..state).map(next).collect();
            expected.extend(&before);
        }
        expected.extend(kept);

        let call = RecurrentCall { cell, sizes: [steps, batch, width], method };
        check(&expected, if method == Method::BF16 { 1e-2 } else { 1e-5 }, |cpu, out| {
            let (pack, mut packed) = (PackCall { filter: call.filter(), float: Float::F32, strides: [width, 1, 0, 0], scaled: false }, vec![f32::NAN; call.filter().packed_len()]);
            cpu.pack(&pack, Floats::F32(&matrix), None, &mut packed).unwrap();
            let layer = Recurrence { call, inputs: &inputs, weights: &packed, bias: &bias, hidden: &hidden, memory: &memory };
            assert_eq!(cpu.recur(&Recurrence { hidden: &hidden[1..], ..layer }, &mut *out), Err(Misfit("state")));
            cpu.recur(&layer, out).unwrap();
        });
    }
}

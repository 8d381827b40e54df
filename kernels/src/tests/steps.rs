//! A decoder's step, with and without pages.

use super::*;

/// As a cache of this type holds it.
fn narrowed(float: Float, value: f32) -> f64 {
    match float {
        Float::F32 => value.into(),
        Float::F16 => half::f16::from_f32(value).into(),
        Float::BF16 => half::bf16::from_f32(value).into(),
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 96, failure_persistence: None, ..Default::default() })]

    #[test]
    fn each_sequence_attends_to_its_own_pages(
        seed: u64,
        float in prop::sample::select(&FLOATS[..]),
        page in prop::sample::select(&[None, Some(1usize), Some(7), Some(32)][..]),
        cap in prop::option::of(0.2f32..5.0),
        (shared, group) in (1..3usize, 1..8usize),
        width in sizes(&[32, 64, 72], 20),
        context in sizes(&[140, 600], 60),
    ) {
        let (rng, heads, size) = (&mut Rng::with_seed(seed), shared * group, page.unwrap_or(context));
        let (sequences, row) = (page.map_or(1, |_| rng.usize(1..4)), context.div_ceil(size));
        let mut pages: Vec<i32> = (0..(sequences * row) as i32).collect();
        // Some stay beside their neighbours.
        rng.shuffle(&mut pages[row / 2..]);
        let counts: Vec<i32> = (0..sequences).map(|_| [1, 1, 2, 5, 19, 0][rng.usize(..5 + usize::from(page.is_some()))].min(context as i32)).collect();
        let starts: Vec<i32> = counts.iter().map(|count| rng.i32(0..=context as i32 - count)).collect();
        let tokens = counts.iter().sum::<i32>() as usize + page.map_or(0, |_| rng.usize(1..3));
        let (cells, window) = (pages.len() * size, if rng.bool() { u32::MAX } else { rng.u32(1..150) });
        let rows = [heads, shared, shared].map(|heads| random(rng, tokens * heads * width, 1.5));
        let caches = [(); 2].map(|()| Stored::new(rng, Encoding::Dense(float), [shared * cells, width], 1.0));

        let places: Vec<(usize, usize)> = (0..sequences).flat_map(|at| (0..counts[at]).map(move |step| (at, step))).map(|(at, step)| (at, (starts[at] + step) as usize)).collect();
        let cell = |head: usize, (at, position): (usize, usize)| (head * cells + pages[at * row + position / size] as usize * size + position % size) * width;
        let mut held = [caches[0].exact.clone(), caches[1].exact.clone()];
        for (held, new) in held.iter_mut().zip(&rows[1..]) {
            for (index, new) in new.chunks(width).take(places.len() * shared).enumerate() {
                held[cell(index % shared, places[index / shared])..].iter_mut().zip(new).for_each(|(to, &value)| *to = narrowed(float, value));
            }
        }
        let mut expected = vec![0.0; rows[0].len()];
        for (index, (out, query)) in expected.chunks_mut(width).zip(rows[0].chunks(width)).take(places.len() * heads).enumerate() {
            let (at, position) = places[index / heads];
            let seen = ((position + 1).saturating_sub(window as usize)..=position).map(|key| cell(index % heads / group, (at, key)));
            let score = |cell: usize| 0.3 * query.iter().zip(&held[0][cell..]).map(|(&q, k)| f64::from(q) * k).sum::<f64>();
            let weight = |cell: usize| cap.map(f64::from).map_or(score(cell), |cap| cap * (score(cell) / cap).tanh()).exp();
            let total: f64 = seen.clone().map(weight).sum();
            for cell in seen {
                let share = weight(cell) / total;
                out.iter_mut().zip(&held[1][cell..]).for_each(|(out, value)| *out += share * value);
            }
        }

        let layout = StepLayout { tokens, heads: [heads, shared], width, cells, page };
        let sequences = Sequences { starts: &starts, counts: &counts, pages: &pages };
        check(&expected, 1e-5, |cpu, out| {
            let [mut keys, mut values] = caches.each_ref().map(|it| zmlc_shape::AlignedBytes::copy_of(it.array.bytes()).unwrap());
            cpu.step((&layout, float), &rows[0], (sequences, Scoring { scale: 0.3, cap, window, sinks: &[], is_mutual: false }), Caches::Both([(&rows[1], &mut keys), (&rows[2], &mut values)]), out).unwrap();
            for (bytes, (held, old)) in [keys, values].into_iter().zip(held.iter().zip(&caches)) {
                let written = Array::from_bytes(old.array.shape().clone(), bytes).unwrap().convert(DType::F32).unwrap();
                assert!(written.as_slice::<f32>().unwrap().iter().map(|&it| f64::from(it)).eq(held.iter().copied()));
            }
        });
    }
}

#[test]
fn sequences_that_leave_the_tokens_or_the_cache_are_refused() {
    let layout = StepLayout { tokens: 3, heads: [1, 1], width: 1, cells: 8, page: Some(2) };
    let step = |starts: [i32; 2], counts: [i32; 2], pages: [i32; 4]| {
        let ([mut keys, mut values], mut out) = ([[0f32; 8]; 2], [0f32; 3]);
        let caches = Caches::Both(
            [&mut keys, &mut values].map(|it| (&[0.0; 3][..], bytemuck::bytes_of_mut(it))),
        );
        let sequences = Sequences { starts: &starts, counts: &counts, pages: &pages };
        CPUS[0].step(
            (&layout, Float::F32),
            &[0.0; 3],
            (sequences, Scoring { scale: 1.0, cap: None, window: 9, sinks: &[], is_mutual: false }),
            caches,
            &mut out,
        )
    };
    assert_eq!(step([1, -7], [3, 0], [3, 0, -1, 9]), Ok(()));
    for counts in [[3, 1], [-1, 1], [i32::MAX, i32::MAX]] {
        assert_eq!(step([0, 0], counts, [0, 1, 2, 3]), Err(Misfit("list of counts")));
    }
    for start in [-1, 2, i32::MAX] {
        assert_eq!(step([start, 0], [3, 0], [0, 1, 2, 3]), Err(Misfit("list of starts")));
    }
    for page in [-1, 4] {
        assert_eq!(step([1, 0], [3, 0], [0, page, 2, 3]), Err(Misfit("table of pages")));
    }
}

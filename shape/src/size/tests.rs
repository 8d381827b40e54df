use super::*;

fn at(size: Size, values: [i64; 2]) -> i64 {
    let mut of = |symbol: Symbol| values[usize::from(symbol.name == "b")].into();
    size.substituted(&mut HashMap::new(), &mut of).fixed().unwrap()
}

#[test]
fn any_expression_has_the_value_of_plain_arithmetic_and_keeps_its_bounds() {
    let points = Vec::from_iter((1..=13).flat_map(|a| (0..=6).map(move |b| [a, b])));
    let down = |a: i64, b: i64| if b == 0 { 0 } else { (a as f64 / b as f64).floor() as i64 };
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..400 {
        let ranges = [Size::range("a", 1..=13), Size::range("b", 0..=6)];
        let mut made = Vec::from_iter(
            (0..2).map(|it| (ranges[it], Vec::from_iter(points.iter().map(|at| at[it])))),
        );
        for _ in 0..8 {
            let number = random.i64(-3..9);
            let (a, ours) = made[random.usize(..made.len())].clone();
            let (b, theirs) = made
                .get(random.usize(..2 * made.len()))
                .cloned()
                .unwrap_or((number.into(), vec![number; points.len()]));
            let (size, plain): (Size, &dyn Fn(i64, i64) -> i64) = match random.usize(..8) {
                0 => (a + b, &|a, b| a + b),
                1 => (a - b, &|a, b| a - b),
                2 if a.most().max(-a.least()) < 200 => (a * b, &|a, b| a * b),
                // A quotient is taken to be exact even where its divisor is 0.
                3 | 4 if b.least() > 0 || b.most() < 0 => (a / b, &down),
                5 if b.least() > 0 => (a % b, &i64::rem_euclid),
                6 => (a.choose(b, 2), &|a, b| if a > 0 { b } else { 2 }),
                7 => (a.minimum(b), &i64::min),
                _ => (a.maximum(b), &i64::max),
            };
            let values = Vec::from_iter(ours.iter().zip(&theirs).map(|(&a, &b)| plain(a, b)));
            for (&point, &value) in points.iter().zip(&values) {
                assert_eq!(at(size, point), value, "{size} at {point:?}");
                assert!(
                    (size.least()..=size.most()).contains(&value),
                    "{size} is {value} at {point:?}"
                );
            }
            made.push((size, values));
        }
    }
}

#[test]
fn what_models_spell_in_several_ways_has_one_form() {
    let (h, w) = (Size::range("h", 32..=999), Size::range("w", 32..=999));
    let halved = |size: Size| (size + 2 - 3) / 2 + 1;
    assert_eq!(halved(halved(h)), h.div_ceil(4));
    let padded = h + (Size::from(7) - h % 7) % 7;
    assert_eq!((padded / 7 * 7, (padded - h).least(), (padded - h).most()), (padded, 0, 6));
    assert_eq!((halved(h) * halved(w) * 64 / 64 / halved(w), h.minimum(i64::MAX)), (halved(h), h));
    assert_eq!(((h - 400) / 320 + 1).to_string(), "(h + 240) / 320 - 1");
}

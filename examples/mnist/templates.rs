//! Digits drawn from strokes, and weights that recognize them, so that the demo needs no data set.

use zmlc::prelude::*;

pub const SIDE: usize = 28;
pub const PIXELS: usize = SIDE * SIDE;

/// Each digit is one line through these points, given as x and y.
const STROKES: [&[(i8, i8)]; 10] = [
    &[(14, 5), (10, 7), (8, 14), (10, 21), (14, 23), (18, 21), (20, 14), (18, 7), (14, 5)],
    &[(12, 8), (15, 5), (14, 23)],
    &[(9, 8), (13, 5), (18, 7), (18, 12), (8, 22), (21, 22)],
    &[(9, 6), (16, 5), (18, 9), (13, 13), (19, 17), (16, 22), (8, 22)],
    &[(12, 5), (7, 16), (21, 15), (17, 15), (18, 6), (17, 23)],
    &[(20, 5), (11, 6), (10, 13), (16, 13), (19, 17), (15, 22), (8, 21)],
    &[(17, 4), (11, 10), (9, 18), (13, 22), (18, 19), (17, 14), (10, 16)],
    &[(8, 7), (20, 7), (13, 24)],
    &[(14, 13), (10, 9), (14, 5), (19, 8), (9, 19), (13, 23), (18, 19), (14, 13)],
    &[(19, 9), (15, 6), (10, 9), (11, 14), (18, 12), (19, 9), (16, 24)],
];

/// Draws `digit`, moved by `shift` pixels.
pub fn draw(digit: usize, shift: (f32, f32)) -> Vec<u8> {
    let distance = |x: f32, y: f32, line: &[(i8, i8)]| {
        let [ax, ay, bx, by] = [line[0].0, line[0].1, line[1].0, line[1].1].map(f32::from);
        let (dx, dy) = (bx - ax, by - ay);
        let along = (((x - ax) * dx + (y - ay) * dy) / (dx * dx + dy * dy)).clamp(0.0, 1.0);
        (x - ax - along * dx).hypot(y - ay - along * dy)
    };
    let ink = |pixel: usize| {
        let (x, y) = ((pixel % SIDE) as f32 - shift.0, (pixel / SIDE) as f32 - shift.1);
        let nearest =
            STROKES[digit].windows(2).map(|line| distance(x, y, line)).fold(f32::MAX, f32::min);
        ((2.0 - nearest).clamp(0.0, 1.0) * 255.0) as u8
    };
    (0..PIXELS).map(ink).collect()
}

/// Each hidden unit fires when the image is close to one digit at one of nine positions, and each
/// output adds up the units of its digit.
pub fn weights() -> zmlc::Result<Weights> {
    let shifts =
        || (-1..=1).flat_map(|x: i8| (-1..=1).map(move |y: i8| (f32::from(x), f32::from(y))));
    let hidden = 10 * shifts().count();
    let (mut matchers, mut thresholds) = (Vec::new(), Vec::new());
    for image in (0..10).flat_map(|digit| shifts().map(move |shift| draw(digit, shift))) {
        // Ink off the template counts against it, or every 3 would also be an 8.
        let matcher: Vec<f32> = image.iter().map(|&ink| f32::from(ink) - 80.0).collect();
        let own_score: f32 =
            matcher.iter().zip(&image).map(|(weight, &ink)| weight * f32::from(ink)).sum();
        matchers.extend(matcher.iter().map(|weight| weight / own_score));
        thresholds.push(-0.5f32);
    }
    let votes = (0..10 * hidden).map(|at| at / hidden == at % hidden / (hidden / 10));
    Ok(Weights::from_arrays([
        ("fc1.weight", Array::new(shape![hidden, PIXELS; f32], &matchers)?),
        ("fc1.bias", Array::new(shape![hidden; f32], &thresholds)?),
        ("fc2.weight", Array::from_scalars(shape![10, hidden; f32], votes)?),
        ("fc2.bias", Array::zeros(shape![10; f32])?),
    ]))
}

//! The times of Whisper's words, from where its decoder looks as it reads each token. The method is transformers'.

use std::ops::Range;

/// The frames that a median smooths.
const SMOOTHED: usize = 7;

/// For each token, the frame at which it starts. `weights` has for each head a row of `stride` frames for every one of `rows` tokens.
pub(super) fn starts(
    weights: &[f32],
    [rows, stride]: [usize; 2],
    tokens: Range<usize>,
    frames: usize,
) -> Vec<usize> {
    let mut likeness = vec![0.0; tokens.len() * frames];
    for head in weights.chunks_exact(rows * stride) {
        let own = Vec::from_iter(tokens.clone().map(|at| &head[at * stride..][..frames]));
        let mean = |each: &dyn Fn(&[f32]) -> f32| {
            own.iter().map(|row| each(row)).sum::<f32>() / own.len() as f32
        };
        let means = Vec::from_iter((0..frames).map(|at| mean(&|row| row[at])));
        let spreads =
            Vec::from_iter((0..frames).map(|at| {
                mean(&|row| (row[at] - means[at]).powi(2)).sqrt().max(f32::MIN_POSITIVE)
            }));
        for (row, sums) in own.iter().zip(likeness.chunks_exact_mut(frames)) {
            let scaled = Vec::from_iter((0..frames).map(|at| (row[at] - means[at]) / spreads[at]));
            for (at, sum) in sums.iter_mut().enumerate() {
                // Past its ends, a row is mirrored.
                let mirrored = |at: usize| {
                    (frames - 1).saturating_sub((frames - 1).abs_diff(at.abs_diff(SMOOTHED / 2)))
                };
                let mut near: [f32; SMOOTHED] =
                    std::array::from_fn(|step| scaled[mirrored(at + step)]);
                *sum += *near.select_nth_unstable_by(SMOOTHED / 2, f32::total_cmp).1;
            }
        }
    }
    warp(&likeness, frames)
}

/// Dynamic time warping: the first frame of each row on the path from corner to corner with the greatest sum.
fn warp(likeness: &[f32], frames: usize) -> Vec<usize> {
    let (rows, width) = (likeness.len() / frames, frames + 1);
    let (mut best, mut steps) =
        (vec![f32::NEG_INFINITY; (rows + 1) * width], vec![1; (rows + 1) * width]);
    best[0] = 0.0;
    for (index, like) in likeness.iter().enumerate() {
        let at = (index / frames + 1) * width + index % frames + 1;
        let [both, token, frame] = [width + 1, width, 1].map(|step| best[at - step]);
        steps[at] = match () {
            () if both > token && both > frame => width + 1,
            () if token > both && token > frame => width,
            () => 1,
        };
        best[at] = best[at - steps[at]] + like;
    }
    let (mut starts, mut at) = (vec![0; rows], best.len() - 1);
    while at >= width && at % width > 0 {
        starts[at / width - 1] = at % width - 1;
        at -= steps[at];
    }
    starts
}

/// Joins tokens, given as their bytes, into words. In a language that is written without spaces, each whole character starts one.
pub(super) fn group(tokens: &[Vec<u8>], has_spaces: bool) -> Vec<(Range<usize>, String)> {
    let (mut words, mut first, mut bytes) = (Vec::<(Range<usize>, String)>::new(), 0, Vec::new());
    for (end, token) in (1..).zip(tokens) {
        bytes.extend(token);
        if str::from_utf8(&bytes).is_err_and(|it| it.error_len().is_none()) && end < tokens.len() {
            continue;
        }
        let text = String::from_utf8_lossy(&bytes).into_owned();
        let is_word = |text: &str| text.contains(char::is_alphanumeric);
        let starts = text.starts_with(char::is_whitespace) || !has_spaces && is_word(&text);
        match words
            .last_mut()
            .filter(|last| !starts || !is_word(&last.1) && !last.1.ends_with(['.', '?', '!']))
        {
            Some(last) => (last.0.end, last.1) = (end, last.1.clone() + &text),
            None => words.push((first..end, text)),
        }
        (first, bytes) = (end, Vec::new());
    }
    words.retain(|it| !it.1.trim().is_empty());
    words
}

#[test]
fn tokens_start_where_they_are_looked_at_and_join_into_words() {
    let owner = |frame: usize| [10, 25].iter().filter(|&&end| frame >= end).count();
    let weights = Vec::from_iter((0..4 * 50).map(|at| f32::from(at / 50 == owner(at % 50) + 1)));
    assert_eq!(starts(&weights, [4, 50], 1..4, 40), [0, 10, 25]);
    assert_eq!(starts(&weights, [4, 50], 1..3, 1), [0, 0]);

    let words = |parts: &[&[u8]], has_spaces| {
        Vec::from_iter(
            group(&Vec::from_iter(parts.iter().map(|it| it.to_vec())), has_spaces)
                .into_iter()
                .map(|it| it.1),
        )
    };
    assert_eq!(words(&[b" \"", b"Caf", b"\xc3", b"\xa9", b",", b" no"], true), [" \"Café,", " no"]);
    assert_eq!(
        words(&[b"\xe6\x9d", b"\xb1", "京".as_bytes(), "。".as_bytes()], false),
        ["東", "京。"]
    );
}

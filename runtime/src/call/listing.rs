//! Listing a signature's arrays in one short line.

use zmlc_shape::Escaped;

/// The most items in a list.
const SHOWN: usize = 12;
/// The fewest arrays to a type for which a run is collapsed.
const RUN: usize = 4;

/// An array's name and its type.
type Array<'a> = (&'a str, String);

/// `(x: i32[], cache.*: 60 x f32[8])`.
pub(super) fn list<'a>(arrays: impl Iterator<Item = Array<'a>>) -> String {
    let arrays: Vec<Array<'_>> = arrays.collect();
    // Each with the number of arrays that it stands for.
    let mut items: Vec<(String, usize)> = Vec::new();
    for run in arrays.chunk_by(related) {
        match collapsed(run) {
            Some(item) => items.push((item, run.len())),
            None => {
                items.extend(run.iter().map(|(name, ty)| (format!("{}: {ty}", Escaped(name)), 1)))
            }
        }
    }
    let more: usize = items.iter().skip(SHOWN).map(|(_, count)| count).sum();
    let shown = items.into_iter().take(SHOWN).map(|(item, _)| item);
    let items: Vec<String> = shown.chain((more > 0).then(|| format!("and {more} more"))).collect();
    format!("({})", items.join(", "))
}

/// Whether two arrays are parts of one argument, or differ only in a number at the end of their names.
fn related(a: &Array<'_>, b: &Array<'_>) -> bool {
    let [stem_a, stem_b] =
        [a.0, b.0].map(|name| name.trim_end_matches(|c: char| c.is_ascii_digit()));
    match [a.0, b.0].map(|name| name.split_once('.')) {
        [Some((a, _)), Some((b, _))] => a == b,
        [None, None] => stem_a == stem_b && a.1 == b.1,
        _ => false,
    }
}

fn collapsed(run: &[Array<'_>]) -> Option<String> {
    let mut types: Vec<(&str, usize)> = Vec::new();
    for (_, ty) in run {
        match types.iter_mut().find(|(known, _)| known == ty) {
            Some((_, count)) => *count += 1,
            None => types.push((ty, 1)),
        }
        if types.len() > SHOWN.min(run.len() / RUN) {
            return None;
        }
    }
    let (first, last) = (run.first()?.0, run.last()?.0);
    let name = match first.split_once('.') {
        Some((head, _)) => format!("{}.*", Escaped(head)),
        None => format!("{} to {}", Escaped(first), Escaped(last)),
    };
    let types: Vec<String> = types.iter().map(|(ty, count)| format!("{count} x {ty}")).collect();
    Some(format!("{name}: {}", types.join(" + ")))
}

#[test]
fn only_long_runs_of_related_arrays_are_collapsed() {
    let listed = |count, array: fn(usize) -> (String, &'static str)| {
        let arrays: Vec<_> = (0..count).map(array).collect();
        list(arrays.iter().map(|(name, ty)| (name.as_str(), ty.to_string())))
    };
    assert_eq!(listed(3, |i| (format!("c.{i}"), "A")), "(c.0: A, c.1: A, c.2: A)");
    assert_eq!(listed(60, |i| (format!("c.{i}.k"), ["A", "B"][i % 2])), "(c.*: 30 x A + 30 x B)");
    assert_eq!(listed(8, |i| (format!("c{}.{i}", i / 4), "A")), "(c0.*: 4 x A, c1.*: 4 x A)");
    assert_eq!(
        listed(12, |i| (format!("arg{i}"), if i == 0 { "A" } else { "B" })),
        "(arg0: A, arg1 to arg11: 11 x B)"
    );
    assert_eq!(listed(4, |i| (["q", "k", "v", "m"][i].into(), "A")), "(q: A, k: A, v: A, m: A)");
    let long = listed(20, |i| (if i < 13 { format!("a{i}_") } else { format!("c.{i}") }, "A"));
    assert!(long.ends_with("a11_: A, and 8 more)"), "{long}");
}

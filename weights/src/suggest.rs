/// Up to three of `names` that are most like `wanted`, best first.
pub fn nearest<'a>(wanted: &str, names: impl IntoIterator<Item = &'a str>) -> Vec<&'a str> {
    // A wrong prefix is the commonest mistake, and edit distance alone ranks it badly.
    let extends =
        |long: &str, short: &str| long.strip_suffix(short).is_some_and(|rest| rest.ends_with('.'));
    let mut ranked: Vec<_> = names
        .into_iter()
        .filter(|name| *name != wanted)
        .map(|name| {
            (
                !extends(name, wanted) && !extends(wanted, name),
                strsim::levenshtein(wanted, name),
                name,
            )
        })
        .collect();
    ranked.sort_unstable();
    ranked.into_iter().take(3).map(|(.., name)| name).collect()
}

#[test]
fn a_missing_prefix_outranks_a_close_spelling() {
    let names = ["fc2.weight", "model.encoder.fc1.weight", "zzz", "fc1.bias"];
    assert_eq!(
        nearest("fc1.weight", names),
        ["model.encoder.fc1.weight", "fc2.weight", "fc1.bias"]
    );
}

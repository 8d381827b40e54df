//! Limits on JSON that are checked before it is parsed. Shared with the other zmlc crates; not public API.

/// Parsed, two bytes of text can take 144 of memory, so a limit on the text alone bounds too little.
const MAX_VALUES: usize = 1 << 22;
const MAX_DEPTH: usize = 64;

/// The limit that `json` passes, if any, as a phrase. Whether it is valid is left to the parser.
pub fn excess(json: &[u8]) -> Option<String> {
    scan(json, false)
}

/// [`excess`] before a JSON5 parser, which is to read Python's numbers. Its other quotes and its comments could hide brackets.
pub fn python_excess(json: &[u8]) -> Option<String> {
    scan(json, true)
}

fn scan(json: &[u8], is_lenient: bool) -> Option<String> {
    let (mut values, mut depth, mut quoted) = (0, 0usize, false);
    let mut bytes = json.iter();
    while let Some(byte) = bytes.next() {
        match (quoted, byte) {
            (_, b'"') => quoted = !quoted,
            (true, b'\\') => _ = bytes.next(),
            (false, b'\'' | b'/') if is_lenient => {
                return Some("a comment or single quotes".into());
            }
            (false, b',' | b':') => values += 1,
            (false, b'[' | b'{') => (values, depth) = (values + 1, depth + 1),
            (false, b']' | b'}') => depth = depth.saturating_sub(1),
            _ => continue,
        }
        if depth > MAX_DEPTH {
            return Some(format!("more than {MAX_DEPTH} levels of nesting"));
        } else if values > MAX_VALUES {
            return Some(format!("more than {MAX_VALUES} keys and values"));
        }
    }
    None
}

#[test]
fn brackets_in_strings_do_not_count() {
    let brackets = "[".repeat(65);
    assert_eq!(excess(format!(r#"["\"{brackets}"]"#).as_bytes()), None);
    assert!(excess(format!(r#"["\\",{brackets}"#).as_bytes()).is_some());
}

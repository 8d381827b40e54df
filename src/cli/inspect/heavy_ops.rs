//! Finding the dots, convolutions and reduce-windows in StableHLO text.
//!
//! This MLIR cannot parse the dialect's own syntax, in which imported modules come, so the text is
//! scanned. In that syntax and the generic one alike, an op's types follow its first colon outside brackets.

use std::{cmp::Reverse, collections::HashMap, fmt};

use serde_json::{Value, json};
use zmlc_runtime::{DType, shapes::Escaped};

/// One op at one set of types.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct HeavyOp {
    name: &'static str,
    operands: Vec<Type>,
    results: Vec<Type>,
}

/// Not a `Shape`, since a module may use dtypes inside that zmlc lacks.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Type {
    dtype: String,
    dims: Vec<u64>,
}

#[derive(Default)]
struct Function<'a> {
    name: Option<&'a str>,
    ops: Vec<HeavyOp>,
    /// The symbols that it names, once for each time.
    callees: Vec<&'a str>,
}

/// Each with how often `main` reaches it, a loop's body counting once. Those that touch the most elements come first.
pub(super) fn find(module: &str) -> Vec<(HeavyOp, u64)> {
    let (functions, mut counts) = (functions(module), HashMap::new());
    for (calls, function) in call_counts(&functions).into_iter().zip(functions) {
        for op in function.ops.into_iter().filter(|_| calls > 0) {
            let count: &mut u64 = counts.entry(op).or_default();
            *count = count.saturating_add(calls);
        }
    }
    let mut ops = Vec::from_iter(counts);
    ops.sort_by_cached_key(|(op, count)| {
        (Reverse(op.elements().saturating_mul(*count)), op.clone())
    });
    ops
}

fn functions(mut text: &str) -> Vec<Function<'_>> {
    let (mut functions, mut current) = (Vec::new(), Function::default());
    // The ops whose types are still to come, each with its depth in brackets.
    let (mut open, mut depth) = (Vec::new(), 0usize);
    let (mut previous, mut generic) = (["", ""], false);
    while let Some(token) = next_token(&mut text) {
        let word = token.trim_matches('"');
        match (previous, token) {
            (_, "(" | "[" | "{") => depth += 1,
            (_, ")" | "]" | "}") => depth = depth.saturating_sub(1),
            (_, ":") => {
                let op = open.pop_if(|&mut (_, at)| at == depth);
                current.ops.extend(op.and_then(|(name, _)| HeavyOp::read(name, &mut text)));
            }
            ([_, "@"], _) if current.name.is_none() && !generic => current.name = Some(word),
            ([_, "@"], _) => current.callees.push(word),
            (["sym_name", "="], _) => current.name = current.name.or(Some(word)),
            // Neither an attribute, such as `#stablehlo.dot<...>`, nor a string in a location is an op.
            ([_, "#"], _) => {}
            _ if word != token && !starts_operands(text) => {}
            _ if word == "func.func" => {
                functions.push(std::mem::take(&mut current));
                generic = word != token;
            }
            _ => open.extend(heavy_name(word).map(|name| (name, depth))),
        }
        previous = [previous[1], token];
    }
    functions.push(current);
    // The first is the module's own heading.
    functions.split_off(1)
}

fn starts_operands(text: &str) -> bool {
    text.strip_prefix('(').is_some_and(|rest| rest.trim_start().starts_with(['%', ')']))
}

fn heavy_name(op: &str) -> Option<&'static str> {
    match op.strip_prefix("stablehlo.").or(op.strip_prefix("mhlo."))? {
        "dot" | "dot_general" => Some("dot"),
        "convolution" | "dynamic_conv" => Some("convolution"),
        "reduce_window" => Some("reduce_window"),
        _ => None,
    }
}

/// Takes a word, a string with its quotes, or any other character. Comments are skipped.
fn next_token<'a>(text: &mut &'a str) -> Option<&'a str> {
    *text = text.trim_start();
    while text.starts_with("//") {
        *text = text.split_once('\n')?.1.trim_start();
    }
    let in_word = |c: char| c.is_ascii_alphanumeric() || matches!(c, '_' | '.' | '$');
    let len = match text.chars().next()? {
        '"' => {
            let mut escaped = false;
            2 + text.bytes().skip(1).position(|byte| {
                let ends = byte == b'"' && !escaped;
                escaped = byte == b'\\' && !escaped;
                ends
            })?
        }
        first if in_word(first) => text.find(|c| !in_word(c)).unwrap_or(text.len()),
        other => other.len_utf8(),
    };
    let token;
    (token, *text) = text.split_at(len);
    Some(token)
}

/// How often one call of `main` calls each function. Recursion, which XLA refuses, counts for nothing.
fn call_counts(functions: &[Function<'_>]) -> Vec<u64> {
    let index: HashMap<&str, usize> =
        functions.iter().enumerate().filter_map(|(at, it)| Some((it.name?, at))).collect();
    let callees = |at: usize| functions[at].callees.iter().filter_map(|name| index.get(name));
    let mut callers = vec![0usize; functions.len()];
    (0..functions.len()).flat_map(callees).for_each(|&callee| callers[callee] += 1);

    let mut counts: Vec<u64> =
        functions.iter().map(|it| (it.name == Some("main")).into()).collect();
    let mut ready: Vec<usize> = (0..functions.len()).filter(|&at| callers[at] == 0).collect();
    while let Some(caller) = ready.pop() {
        for &callee in callees(caller) {
            counts[callee] = counts[callee].saturating_add(counts[caller]);
            callers[callee] -= 1;
            ready.extend((callers[callee] == 0).then_some(callee));
        }
    }
    counts
}

impl HeavyOp {
    /// Takes `(tensor<2x3xf32>, tensor<3xf32>) -> tensor<2xf32>`.
    fn read(name: &'static str, text: &mut &str) -> Option<HeavyOp> {
        let mut operands = Type::read_list(text)?;
        *text = text.trim_start().strip_prefix("->")?;
        let results = Type::read_list(text)?;
        if name == "reduce_window" {
            // The rest are starting values.
            operands.truncate(results.len());
        }
        Some(HeavyOp { name, operands, results })
    }

    fn elements(&self) -> u64 {
        let len = |it: &Type| it.dims.iter().copied().fold(1, u64::saturating_mul);
        self.operands.iter().chain(&self.results).map(len).fold(0, u64::saturating_add)
    }

    pub fn json(&self, count: u64) -> Value {
        let [operands, results] = [&self.operands, &self.results].map(|types| {
            Value::from_iter(types.iter().map(|it| json!({ "dtype": it.dtype, "dims": it.dims })))
        });
        json!({ "op": self.name, "count": count, "operands": operands, "results": results })
    }
}

impl Type {
    /// Takes one type, or several in parentheses.
    fn read_list(text: &mut &str) -> Option<Vec<Type>> {
        let Some(inside) = text.trim_start().strip_prefix('(') else {
            return Some(vec![Type::read(text)?]);
        };
        *text = inside;
        let mut types = vec![Type::read(text)?];
        while next_token(text)? == "," {
            types.push(Type::read(text)?);
        }
        Some(types)
    }

    fn read(text: &mut &str) -> Option<Type> {
        *text = text.trim_start().strip_prefix("tensor<")?;
        let (start, mut depth) = (*text, 1usize);
        while depth > 0 {
            match next_token(text)? {
                "<" => depth += 1,
                ">" => depth -= 1,
                _ => {}
            }
        }
        let (mut element, mut dims) = (&start[..start.len() - text.len() - 1], Vec::new());
        while let Some((Ok(size), rest)) =
            element.split_once('x').map(|(size, rest)| (size.trim().parse(), rest))
        {
            dims.push(size);
            element = rest;
        }
        let dtype = match element.trim() {
            "i1" => "bool".into(),
            "complex<f32>" => DType::Complex64.name().into(),
            "complex<f64>" => DType::Complex128.name().into(),
            other => {
                other.strip_prefix("ui").map_or(other.to_lowercase(), |bits| format!("u{bits}"))
            }
        };
        Some(Type { dtype, dims })
    }
}

impl fmt::Display for HeavyOp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [operands, results] = [&self.operands, &self.results].map(|types| {
            let shown = types.iter().map(|it| format!("{}{:?}", Escaped(&it.dtype), it.dims));
            shown.collect::<Vec<_>>().join(", ")
        });
        write!(f, "{} {operands} -> {results}", self.name)
    }
}

#[test]
fn broken_text_is_survived() {
    let module = r#"func.func @main() { call @f() call @"é\"" } func.func @f() { call @main()
        %0 = "stablehlo.dot"(%a, %b) {n = #stablehlo.dot<>, m = 1 : i64}
            : (tensor<18446744073709551615x9xcomplex<f32>>, tensor<i1>) -> tensor<?xé> }"#;
    for (at, _) in module.char_indices() {
        find(&module[..at]);
        find(&module[at..]);
    }
    let ops = find(&module.replace("call @main()", ""));
    let ops: Vec<String> = ops.iter().map(|(op, count)| format!("{count} {op}")).collect();
    let complex = DType::Complex64;
    assert_eq!(ops, [format!("1 dot {complex}[18446744073709551615, 9], bool[] -> ?xé[]")]);
}

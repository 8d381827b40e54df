//! Keeping `erfc`, with which JAX spells the exact GELU, in one piece. The plugin expands it into
//! polynomials as it parses, so the text that it is given to parse has a custom call instead.

use std::borrow::Cow;

pub(super) const TARGET: &str = "zmlc.erfc";

/// Bytecode, and any other spelling than MLIR's printer's, stays as it is.
pub(super) fn marked(code: &[u8]) -> Cow<'_, [u8]> {
    let has_any = !super::is_bytecode(code) && super::contains(code, "chlo.erfc");
    let Some(text) = has_any.then(|| str::from_utf8(code).ok()).flatten() else {
        return code.into();
    };
    let lines = text.split_inclusive('\n').map(|line| call(line).map_or(line.into(), Cow::from));
    lines.collect::<String>().into_bytes().into()
}

/// No string or comment spans lines, so a line that starts with a value's name starts an op.
fn call(line: &str) -> Option<String> {
    let is_value = |text: &str| {
        let is_name = |name: &str| name.chars().all(|c| c.is_alphanumeric() || "_$.-#".contains(c));
        text.trim_start().strip_prefix('%').is_some_and(is_name)
    };
    let (result, rest) = line.split_once(" = chlo.erfc ")?;
    let (operand, types) = rest.split_once(" : ")?;
    let (from, to) = types.split_once(" -> ")?;
    (is_value(result) && is_value(operand)).then(|| {
        format!("{result} = stablehlo.custom_call @{TARGET}({operand}) : ({from}) -> {to}")
    })
}

#[test]
fn only_ops_are_replaced() {
    let op = "  %5 = chlo.erfc %4#1 : tensor<2xf32> -> tensor<2xf32> loc(#loc3)\n";
    let call = "  %5 = stablehlo.custom_call @zmlc.erfc(%4#1) : (tensor<2xf32>) -> tensor<2xf32> loc(#loc3)\n";
    let quoted = format!("  %6 = test.op {{text = \"{}\"}}\n// {op}", op.trim());
    assert_eq!(*marked(format!("{op}{quoted}").as_bytes()), *format!("{call}{quoted}").as_bytes());
}

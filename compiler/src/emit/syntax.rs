//! How StableHLO spells each op: its name and its attributes.

use zmlc_runtime::{Array, Shape, internal::ffi, shape};

use super::attribute::Attribute;
use crate::{
    Error, Result,
    ir::{
        Addressing, Binary, Collective, Compare, Conv, Dot, Fft, Foreign, Op, Orientation,
        Precision, Setting, Unary, WindowAxis,
    },
};

pub(super) type Attributes = Vec<(&'static str, Attribute)>;

/// The version of the API of custom calls that passes typed buffers and attributes.
const TYPED_FFI: i32 = 4;

/// The name and attributes of `op` with these types. A kernel's operands start with its description.
pub(super) fn spell(
    op: &Op,
    operands: &[&Shape],
    results: &[&Shape],
) -> Result<(&'static str, Attributes)> {
    let list = |values: &[usize]| Attribute::sizes(values.iter().copied());
    Ok(match op {
        Op::Constant(array) => {
            ("stablehlo.constant", vec![("value", Attribute::Dense(array.clone()))])
        }
        Op::Iota { axis } => ("stablehlo.iota", vec![("iota_dimension", Attribute::index(*axis))]),
        Op::Unary(function) => (unary(*function), vec![]),
        Op::Binary(function) => (binary(*function), vec![]),
        Op::Compare(direction) => compare(*direction, compare_type(operands[0])),
        Op::Select => ("stablehlo.select", vec![]),
        Op::Clamp => ("stablehlo.clamp", vec![]),
        Op::Convert => ("stablehlo.convert", vec![]),
        Op::Bitcast => ("stablehlo.bitcast_convert", vec![]),
        &Op::ReducePrecision { exponent_bits, mantissa_bits } => (
            "stablehlo.reduce_precision",
            vec![
                ("exponent_bits", Attribute::I32(exponent_bits.into())),
                ("mantissa_bits", Attribute::I32(mantissa_bits.into())),
            ],
        ),
        Op::Map => ("stablehlo.map", vec![("dimensions", Attribute::sizes(0..results[0].rank()))]),
        Op::Reshape => ("stablehlo.reshape", vec![]),
        Op::Transpose { order } => ("stablehlo.transpose", vec![("permutation", list(order))]),
        Op::Broadcast { places } => {
            ("stablehlo.broadcast_in_dim", vec![("broadcast_dimensions", list(places))])
        }
        Op::Slice { starts, limits, steps } => (
            "stablehlo.slice",
            vec![
                ("start_indices", list(starts)),
                ("limit_indices", list(limits)),
                ("strides", list(steps)),
            ],
        ),
        Op::DynamicSlice => {
            ("stablehlo.dynamic_slice", vec![("slice_sizes", Attribute::sizes(results[0].sizes()))])
        }
        Op::DynamicUpdate => ("stablehlo.dynamic_update_slice", vec![]),
        Op::Pad { low, high, interior } => (
            "stablehlo.pad",
            vec![
                ("edge_padding_low", Attribute::I64s(low.clone())),
                ("edge_padding_high", Attribute::I64s(high.clone())),
                ("interior_padding", list(interior)),
            ],
        ),
        Op::Reverse { axes } => ("stablehlo.reverse", vec![("dimensions", list(axes))]),
        Op::Concat { axis } => {
            ("stablehlo.concatenate", vec![("dimension", Attribute::index(*axis))])
        }
        Op::Gather(addressing) => {
            let numbers = addresses("gather", GATHER, addressing, operands[1], results[0]);
            (
                "stablehlo.gather",
                vec![("dimension_numbers", numbers), ("slice_sizes", list(&addressing.extents))],
            )
        }
        Op::Scatter(addressing) => {
            let [indices, updates] = [0, 1].map(|at| operands[results.len() + at]);
            let numbers = addresses("scatter", SCATTER, addressing, indices, updates);
            ("stablehlo.scatter", vec![("scatter_dimension_numbers", numbers)])
        }
        Op::Dot(it) => ("stablehlo.dot_general", dot(it)),
        Op::Conv(it) => ("stablehlo.convolution", conv(it)?),
        Op::Reduce { axes } => ("stablehlo.reduce", vec![("dimensions", list(axes))]),
        Op::ReduceWindow(axes) => {
            let mut attributes = window(axes)?;
            attributes.extend([
                ("window_dilations", Attribute::sizes(axes.iter().map(|axis| axis.dilation))),
                ("base_dilations", Attribute::sizes(axes.iter().map(|axis| axis.spread))),
            ]);
            ("stablehlo.reduce_window", attributes)
        }
        Op::SelectAndScatter(axes) => ("stablehlo.select_and_scatter", window(axes)?),
        Op::Sort { axis } => (
            "stablehlo.sort",
            vec![("dimension", Attribute::index(*axis)), ("is_stable", Attribute::Bool(true))],
        ),
        Op::TopK => ("chlo.top_k", vec![("k", Attribute::index(results[0].dim(-1)?))]),
        Op::Fft { kind, lengths } => {
            let kind = match kind {
                Fft::Forward => "FFT",
                Fft::Inverse => "IFFT",
                Fft::RealForward => "RFFT",
                Fft::RealInverse => "IRFFT",
            };
            (
                "stablehlo.fft",
                vec![
                    ("fft_type", Attribute::case("fft_type", kind)),
                    ("fft_length", list(lengths)),
                ],
            )
        }
        Op::Cholesky => ("stablehlo.cholesky", vec![("lower", Attribute::Bool(true))]),
        &Op::TriangularSolve { left, lower, unit_diagonal, matrix } => {
            let transpose = match matrix {
                Orientation::Plain => "NO_TRANSPOSE",
                Orientation::Transposed => "TRANSPOSE",
                Orientation::Adjoint => "ADJOINT",
            };
            (
                "stablehlo.triangular_solve",
                vec![
                    ("left_side", Attribute::Bool(left)),
                    ("lower", Attribute::Bool(lower)),
                    ("unit_diagonal", Attribute::Bool(unit_diagonal)),
                    ("transpose_a", Attribute::case("transpose", transpose)),
                ],
            )
        }
        Op::RandomBits => random_bits("THREE_FRY"),
        Op::While => ("stablehlo.while", vec![]),
        Op::If => ("stablehlo.if", vec![]),
        Op::Case => ("stablehlo.case", vec![]),
        Op::Barrier => ("stablehlo.optimization_barrier", vec![]),
        Op::Custom(call) => {
            let mut config = vec![
                (ffi::NAME.into(), Attribute::Text(call.name.into())),
                (ffi::VERSION.into(), Attribute::I64(call.version.into())),
            ];
            config.extend(call.settings.iter().map(|it| (ffi::ATTRIBUTES.into(), setting(it))));
            let mut attributes = custom_call(ffi::TARGET, operands, results, &call.in_place);
            attributes.extend([
                ("backend_config", Attribute::Dictionary(config)),
                ("has_side_effect", Attribute::Bool(call.side_effects)),
            ]);
            ("stablehlo.custom_call", attributes)
        }
        Op::Collective(op) => collective(op)?,
        Op::Foreign(op) => foreign(op, operands, results),
        Op::Kernel(call) => {
            let in_place: Vec<_> =
                call.in_place.iter().map(|&(result, operand)| (result, operand + 1)).collect();
            ("stablehlo.custom_call", custom_call(ffi::KERNEL_TARGET, operands, results, &in_place))
        }
        Op::Call { .. } | Op::Composite(_) | Op::Grouped(_) | Op::Size(_) => {
            return Err(Error::Mlir(format!("{op:?} is no StableHLO op")));
        }
    })
}

fn collective(op: &Collective) -> Result<(&'static str, Attributes)> {
    let (name, groups, axis) = match op {
        Collective::Device => return Ok(("stablehlo.partition_id", Vec::new())),
        Collective::Sum(groups) => ("stablehlo.all_reduce", groups, None),
        Collective::Gather(groups) => ("stablehlo.all_gather", groups, Some(0)),
    };
    let devices = Vec::from_iter(groups.iter().flatten().map(|&it| it as i64));
    let devices = Array::new(zmlc_runtime::shape![groups.len(), groups[0].len(); i64], &devices)?;
    let attributes = [
        ("replica_groups", Attribute::Dense(devices)),
        (
            "channel_handle",
            Attribute::Dialect("#stablehlo.channel_handle<handle = 1, type = 1>".into()),
        ),
        ("use_global_device_ids", Attribute::Dialect("unit".into())),
    ];
    Ok((
        name,
        attributes
            .into_iter()
            .chain(axis.map(|it| ("all_gather_dim", Attribute::index(it))))
            .collect(),
    ))
}

/// What keeps XLA from inlining a call.
pub(super) fn not_inlined() -> (&'static str, Attribute) {
    let entry = ("inlineable".into(), Attribute::Text("false".into()));
    ("mhlo.frontend_attributes", Attribute::Dictionary(vec![entry]))
}

/// What sets a custom call apart from every other, so that XLA merges it with none.
pub(super) fn serial(number: usize) -> (&'static str, Attribute) {
    ("backend_config", Attribute::Dictionary(vec![("serial".into(), Attribute::index(number))]))
}

fn unary(function: Unary) -> &'static str {
    match function {
        Unary::Exp => "stablehlo.exponential",
        Unary::Expm1 => "stablehlo.exponential_minus_one",
        Unary::Log => "stablehlo.log",
        Unary::Log1P => "stablehlo.log_plus_one",
        Unary::Sqrt => "stablehlo.sqrt",
        Unary::Rsqrt => "stablehlo.rsqrt",
        Unary::Cbrt => "stablehlo.cbrt",
        Unary::Sin => "stablehlo.sine",
        Unary::Cos => "stablehlo.cosine",
        Unary::Tan => "stablehlo.tan",
        Unary::Asin => "chlo.asin",
        Unary::Acos => "chlo.acos",
        Unary::Atan => "chlo.atan",
        Unary::Sinh => "chlo.sinh",
        Unary::Cosh => "chlo.cosh",
        Unary::Tanh => "stablehlo.tanh",
        Unary::Asinh => "chlo.asinh",
        Unary::Acosh => "chlo.acosh",
        Unary::Atanh => "chlo.atanh",
        Unary::Sigmoid => "stablehlo.logistic",
        Unary::Erf => "chlo.erf",
        Unary::Erfc => "chlo.erfc",
        Unary::ErfInv => "chlo.erf_inv",
        Unary::Lgamma => "chlo.lgamma",
        Unary::Digamma => "chlo.digamma",
        Unary::Floor => "stablehlo.floor",
        Unary::Ceil => "stablehlo.ceil",
        Unary::Round => "stablehlo.round_nearest_even",
        Unary::RoundAway => "stablehlo.round_nearest_afz",
        Unary::CountOnes => "stablehlo.popcnt",
        Unary::LeadingZeros => "stablehlo.count_leading_zeros",
        Unary::Negate => "stablehlo.negate",
        Unary::Not => "stablehlo.not",
        Unary::Abs => "stablehlo.abs",
        Unary::Sign => "stablehlo.sign",
        Unary::IsFinite => "stablehlo.is_finite",
        Unary::Real => "stablehlo.real",
        Unary::Imag => "stablehlo.imag",
    }
}

fn binary(function: Binary) -> &'static str {
    match function {
        Binary::Add => "stablehlo.add",
        Binary::Subtract => "stablehlo.subtract",
        Binary::Multiply => "stablehlo.multiply",
        Binary::Divide => "stablehlo.divide",
        Binary::Remainder => "stablehlo.remainder",
        Binary::Maximum => "stablehlo.maximum",
        Binary::Minimum => "stablehlo.minimum",
        Binary::Power => "stablehlo.power",
        Binary::Atan2 => "stablehlo.atan2",
        Binary::And => "stablehlo.and",
        Binary::Or => "stablehlo.or",
        Binary::Xor => "stablehlo.xor",
        Binary::ShiftLeft => "stablehlo.shift_left",
        Binary::ShiftRightLogical => "stablehlo.shift_right_logical",
        Binary::ShiftRightArithmetic => "stablehlo.shift_right_arithmetic",
        Binary::Complex => "stablehlo.complex",
    }
}

fn foreign(op: &Foreign, operands: &[&Shape], results: &[&Shape]) -> (&'static str, Attributes) {
    match op {
        Foreign::TotalOrder(direction) => compare(*direction, "TOTALORDER"),
        Foreign::RandomBits { philox } => random_bits(if *philox { "PHILOX" } else { "DEFAULT" }),
        Foreign::Random { normal } => {
            let case = if *normal { "NORMAL" } else { "UNIFORM" };
            ("stablehlo.rng", vec![("rng_distribution", Attribute::case("rng_distribution", case))])
        }
        Foreign::Call { target, api_version, config, row_major, in_place, side_effects } => {
            let config = match (*api_version, config.is_empty()) {
                (TYPED_FFI, true) => Attribute::Dictionary(Vec::new()),
                (TYPED_FFI, false) => Attribute::Dialect(config.clone()),
                _ => Attribute::Text(config.clone()),
            };
            let mut attributes = vec![
                ("call_target_name", Attribute::Text(target.clone())),
                ("api_version", Attribute::I32(*api_version)),
                ("backend_config", config),
                ("has_side_effect", Attribute::Bool(*side_effects)),
                aliases(results, in_place),
            ];
            attributes.extend(row_major.then(|| layouts(operands, results)).into_iter().flatten());
            ("stablehlo.custom_call", attributes)
        }
    }
}

fn random_bits(algorithm: &str) -> (&'static str, Attributes) {
    let algorithm = Attribute::case("rng_algorithm", algorithm);
    ("stablehlo.rng_bit_generator", vec![("rng_algorithm", algorithm)])
}

/// It is optional, but without it the plugin folds signed constants as unsigned.
fn compare_type(operand: &Shape) -> &'static str {
    match operand.dtype() {
        dtype if dtype.is_signed_integer() => "SIGNED",
        dtype if dtype.real().is_float() => "FLOAT",
        _ => "UNSIGNED",
    }
}

fn compare(direction: Compare, compare_type: &str) -> (&'static str, Attributes) {
    let direction = match direction {
        Compare::Eq => "EQ",
        Compare::Ne => "NE",
        Compare::Lt => "LT",
        Compare::Le => "LE",
        Compare::Gt => "GT",
        Compare::Ge => "GE",
    };
    let attributes = vec![
        ("compare_type", Attribute::case("comparison_type", compare_type)),
        ("comparison_direction", Attribute::case("comparison_direction", direction)),
    ];
    ("stablehlo.compare", attributes)
}

const GATHER: [&str; 5] = [
    "offset_dims",
    "collapsed_slice_dims",
    "operand_batching_dims",
    "start_indices_batching_dims",
    "start_index_map",
];
const SCATTER: [&str; 5] = [
    "update_window_dims",
    "inserted_window_dims",
    "input_batching_dims",
    "scatter_indices_batching_dims",
    "scatter_dims_to_operand_dims",
];

/// The dimension numbers of a gather or a scatter, which differ only in their `names`.
fn addresses(
    op: &str,
    names: [&str; 5],
    addressing: &Addressing,
    indices: &Shape,
    slices: &Shape,
) -> Attribute {
    let Addressing { addressed, collapsed, batch: [ours, theirs], .. } = addressing;
    let leading = indices.rank() - 1;
    let lists = [&(leading..slices.rank()).collect(), collapsed, ours, theirs, addressed];
    let fields: String =
        names.iter().zip(lists).map(|(name, list)| format!("{name} = {list:?}, ")).collect();
    Attribute::Dialect(format!("#stablehlo.{op}<{fields}index_vector_dim = {leading}>"))
}

fn precision(precision: Precision) -> (&'static str, Attribute) {
    let case = || {
        Attribute::case(
            "precision",
            match precision {
                Precision::Default => "DEFAULT",
                Precision::High => "HIGH",
                Precision::Highest => "HIGHEST",
            },
        )
    };
    ("precision_config", Attribute::List(vec![case(), case()]))
}

fn dot(dot: &Dot) -> Attributes {
    let ([left_batch, right_batch], [left_sum, right_sum]) = (&dot.batch, &dot.summed);
    let numbers = format!(
        "#stablehlo.dot<lhs_batching_dimensions = {left_batch:?}, rhs_batching_dimensions = {right_batch:?}, \
         lhs_contracting_dimensions = {left_sum:?}, rhs_contracting_dimensions = {right_sum:?}>"
    );
    vec![("dot_dimension_numbers", Attribute::Dialect(numbers)), precision(dot.precision)]
}

fn conv(conv: &Conv) -> Result<Attributes> {
    let roles = |axes: &[usize], letters: [&str; 2]| {
        let mut roles = vec![String::new(); axes.len()];
        for (role, &axis) in axes.iter().enumerate() {
            roles[axis] = letters.get(role).map_or_else(|| (role - 2).to_string(), |&it| it.into());
        }
        roles.join(", ")
    };
    let [input, output] = [&conv.input, &conv.output].map(|axes| roles(axes, ["b", "f"]));
    let filter = roles(&conv.filter, ["o", "i"]);
    let list = |values: &[usize]| Attribute::sizes(values.iter().copied());
    Ok(vec![
        (
            "dimension_numbers",
            Attribute::Dialect(format!("#stablehlo.conv<[{input}]x[{filter}]->[{output}]>")),
        ),
        ("window_strides", list(&conv.strides)),
        padding(&conv.padding)?,
        ("lhs_dilation", list(&conv.spread)),
        ("rhs_dilation", list(&conv.dilation)),
        ("feature_group_count", Attribute::index(conv.groups)),
        ("batch_group_count", Attribute::index(1)),
        precision(conv.precision),
    ])
}

fn padding(pairs: &[[i64; 2]]) -> Result<(&'static str, Attribute)> {
    Ok((
        "padding",
        Attribute::Dense(Array::new(shape![pairs.len(), 2; i64], pairs.as_flattened())?),
    ))
}

fn window(axes: &[WindowAxis]) -> Result<Attributes> {
    Ok(vec![
        ("window_dimensions", Attribute::sizes(axes.iter().map(|axis| axis.size))),
        ("window_strides", Attribute::sizes(axes.iter().map(|axis| axis.stride))),
        padding(&axes.iter().map(|axis| axis.padding).collect::<Vec<_>>())?,
    ])
}

/// What each of zmlc's own custom calls states.
fn custom_call(
    target: &str,
    operands: &[&Shape],
    results: &[&Shape],
    in_place: &[(usize, usize)],
) -> Attributes {
    let mut attributes = vec![
        ("call_target_name", Attribute::Text(target.into())),
        ("api_version", Attribute::I32(TYPED_FFI)),
        aliases(results, in_place),
    ];
    attributes.extend(layouts(operands, results));
    attributes
}

fn aliases(results: &[&Shape], in_place: &[(usize, usize)]) -> (&'static str, Attribute) {
    let alias = |&(result, operand): &(usize, usize)| {
        let tuple_indices = if results.len() == 1 { Vec::new() } else { vec![result] };
        Attribute::Dialect(format!(
            "#stablehlo.output_operand_alias<output_tuple_indices = {tuple_indices:?}, operand_index = {operand}, operand_tuple_indices = []>"
        ))
    };
    ("output_operand_aliases", Attribute::List(in_place.iter().map(alias).collect()))
}

/// Without stated layouts, XLA may hand over a transposed operand as it lies.
fn layouts(operands: &[&Shape], results: &[&Shape]) -> [(&'static str, Attribute); 2] {
    [("operand_layouts", row_major(operands)), ("result_layouts", row_major(results))]
}

fn row_major(shapes: &[&Shape]) -> Attribute {
    let layout = |shape: &&Shape| {
        let minor_to_major: Vec<usize> = (0..shape.rank()).rev().collect();
        let elements =
            if minor_to_major.is_empty() { String::new() } else { format!("{minor_to_major:?}") };
        Attribute::Dialect(format!("dense<{elements}> : tensor<{}xindex>", shape.rank()))
    };
    Attribute::List(shapes.iter().map(layout).collect())
}

fn setting(value: &Setting) -> Attribute {
    match value {
        Setting::Bool(value) => Attribute::Bool(*value),
        &Setting::Int(value) => {
            i64::try_from(value).map_or(Attribute::U64(value as u64), Attribute::I64)
        }
        Setting::Float(bits) => Attribute::F64(*bits),
        Setting::Text(text) => Attribute::Text(text.clone()),
        Setting::Ints(values) => Attribute::I64s(values.clone()),
        Setting::Floats(values) => Attribute::Dense(values.clone()),
        Setting::Dictionary(entries) => Attribute::Dictionary(
            entries.iter().map(|(name, value)| (name.clone(), setting(value))).collect(),
        ),
    }
}

#[test]
fn a_convolution_prints_any_order_of_axes() {
    let (ones, channels_last) = (vec![1; 2], vec![0, 3, 1, 2]);
    let attributes = conv(&Conv {
        input: channels_last,
        filter: vec![3, 2, 0, 1],
        output: vec![1, 0, 3, 2],
        strides: ones.clone(),
        padding: vec![[0; 2]; 2],
        spread: ones.clone(),
        dilation: ones,
        groups: 1,
        precision: Precision::Default,
    });
    let expected = "#stablehlo.conv<[b, 0, 1, f]x[0, 1, i, o]->[f, b, 1, 0]>";
    assert!(matches!(&attributes.unwrap()[0].1, Attribute::Dialect(text) if text == expected));
}

//! The bytes of each version, with every field and variant that it brought. They never change.

use crate::*;

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Each description has these bytes, is read back from them, and needs this version.
#[track_caller]
fn pin(version: u32, cases: Vec<(Description, &str)>) {
    let written: Vec<String> = cases.iter().map(|(call, _)| hex(&call.encode())).collect();
    assert_eq!(written, cases.iter().map(|case| case.1).collect::<Vec<_>>());
    for (call, _) in cases {
        let read = Description::decode(&call.encode()).unwrap();
        assert_eq!((format!("{read:?}"), read.version()), (format!("{call:?}"), version));
    }
}

fn alone(call: Call) -> Description {
    Description::new(vec![1, 2, 1], Vec::new(), call)
}

const NORM: NormCall =
    NormCall { centered: true, eps: 0.5, weight: Float::F16, bias: Some(Float::BF16) };
const ROPE: RopeLayout = RopeLayout { width: 64, pairs: 16, interleaved: true, run: 9 };
const WRITE: WriteLayout =
    WriteLayout { lanes: [2, 3], capacity: 300, len: 5, row: 6, strides: [7, 8, 9] };

fn branch(encoding: Encoding, activation: Activation) -> BranchCall {
    let matrix = MatrixCall { encoding, sizes: [19, 576], layer: Some(4) };
    let factor = Some(AffineCall { matrix: MatrixCall { layer: None, ..matrix }, bias: None });
    BranchCall {
        affine: AffineCall { matrix, bias: Some(Float::F32) },
        activation: Some(activation),
        factor,
        residual: true,
    }
}

#[test]
fn version_1() {
    use Activation::*;
    let branches = vec![
        branch(Encoding::Q4, Relu),
        branch(Encoding::Q8, Silu),
        branch(Encoding::Dense(Float::BF16), Gelu),
    ];
    let feeders = [GeluTanh, QuickGelu]
        .map(|it| Feeder { norm: Some(NORM), branch: branch(Encoding::Q4, it) });
    let attention = AttentionCall {
        layout: AttentionLayout {
            queries: [1, 2, 3],
            keys: [4, 5],
            widths: [6, 7],
            strides: [[8, 9, 10], [11, 12, 13], [14, 15, 16]],
            heads_inside: true,
        },
        keys: Float::F16,
        values: Float::BF16,
        update: Some(UpdateCall {
            ropes: [Some(ROPE), None],
            writes: [WRITE, WriteLayout { len: 1, ..WRITE }],
        }),
        scale: 0.25,
        window: Some(200),
        mask: Some(MaskCall { added: true, strides: [17, 18, 19, 20] }),
    };
    pin(
        1,
        vec![
            (
                Description {
                    feeders: feeders.into(),
                    ..alone(Call::Project { norm: None, branches })
                },
                "030102010201010000003f0101020113c004010401000103010113c00400000101010000003f0101020113c004010401000104010113c0040000010000030113c004010401000100010113c0040000010213c004010401000101010213c004000001000213c00401040100010201000213c004000001",
            ),
            (alone(Call::Norm(NORM)), "030102010001010000003f010102"),
            (
                alone(Call::Attention(attention.into())),
                "0301020100020102030405060708090a0b0c0d0e0f10010102010140100109000203ac0205060708090203ac0201060708090000803e01c801010111121314",
            ),
            (alone(Call::Rope(ROPE)), "03010201000340100109"),
            (
                alone(Call::LookUp(branch(Encoding::Q8, Relu).affine.matrix)),
                "0301020100040213c0040104",
            ),
            (alone(Call::Write(WRITE)), "0301020100050203ac020506070809"),
        ],
    );
}

#[test]
fn version_2() {
    use Activation::*;
    let product = |encoding, activation| {
        alone(Call::Project { norm: None, branches: vec![branch(encoding, activation)] })
    };
    let slides = [
        Slide {
            inputs: 1,
            outputs: 2,
            taps: 3,
            stride: 4,
            dilation: 5,
            spread: 6,
            pad: -7,
            after: 0,
        },
        Slide::pointwise(8),
    ];
    let filter = |method| {
        let groups = if matches!(method, Method::Direct | Method::Depthwise) { 13 } else { 1 };
        Filter { sizes: [9, 10, 11, 12], groups, method }
    };
    let conv = |method, residual, activation| {
        let layout =
            ConvLayout { images: 14, slides, filter: filter(method), strides: [15, 16, 17, 18] };
        alone(Call::Conv(
            ConvCall { layout, bias: true, residual, activation: Some(activation) }.into(),
        ))
    };
    let pool = |pooling| {
        alone(Call::Pool(PoolLayout { images: 19, slides, channels: 20, pooling }.into()))
    };
    let dot = DotLayout {
        batch: vec![[1, 2, 3]],
        sizes: [4, 5, 6],
        floats: [Float::F32, Float::F16],
        strides: [[7, 8], [9, 10]],
    };
    let pack = PackCall {
        filter: filter(Method::Winograd4),
        float: Float::BF16,
        strides: [1, 2, 3, 4],
        scaled: true,
    };
    pin(
        2,
        vec![
            (
                product(Encoding::Packed(Float::F16), Relu),
                "0301020100000001030113c00401040100010001030113c004000001",
            ),
            (
                product(Encoding::Q4, Clamp(1, 2)),
                "03010201000000010113c0040104010001050102010113c004000001",
            ),
            (
                product(Encoding::Q4, LeakyRelu(3)),
                "03010201000000010113c00401040100010603010113c004000001",
            ),
            (
                Description { parts: vec![None, Some(64..300), None], ..alone(Call::Rope(ROPE)) },
                "0301020100034010010903000140ac0200",
            ),
            (alone(Call::Dot(dot.into())), "0301020100060101020304050600010708090a"),
            (alone(Call::Pack(pack.into())), "030102010007090a0b0c0103020102030401"),
            (
                conv(Method::Direct, None, HardSigmoid),
                "0301020100080e0102030405060d08080101010100090a0b0c0d000f10111201000107",
            ),
            (
                conv(Method::Depthwise, Some(Residual::BeforeActivation), HardSwish),
                "0301020100080e0102030405060d08080101010100090a0b0c0d010f1011120101000108",
            ),
            (
                conv(Method::Winograd2, Some(Residual::AfterActivation), Sigmoid),
                "0301020100080e0102030405060d08080101010100090a0b0c01020f1011120101010109",
            ),
            (pool(Pooling::Max), "030102010009130102030405060d080801010101001400"),
            (pool(Pooling::Sum), "030102010009130102030405060d080801010101001401"),
        ],
    );
    // Programs declare these sizes.
    let methods = [
        (Method::Direct, 2),
        (Method::Depthwise, 2),
        (Method::Winograd2, 1),
        (Method::Winograd4, 1),
    ];
    let lens = methods
        .map(|(method, groups)| Filter { sizes: [34, 5, 3, 3], groups, method }.packed_len());
    assert_eq!(lens, [2 * 32 * 5 * 9, 48 * 9, 48 * 5 * 16, 48 * 5 * 36]);
}

#[test]
fn version_3() {
    let quantize = Some(QuantizeCall { low: -127, high: 255 });
    let rescale =
        RescaleCall { bias: true, activation: Some(Activation::Gelu), residual: false, quantize };
    let branches = vec![
        IntegerBranchCall { outputs: 4, byte: Byte::I8, offsets: true, rescale: None },
        IntegerBranchCall { outputs: 5, byte: Byte::U8, offsets: false, rescale: Some(rescale) },
    ];
    let product = IntegerCall { sizes: [1, 2, 3], byte: Byte::I8, quantize, branches };
    let matrices = IntegerMatrices { byte: Byte::U8, sizes: [1, 2, 3], strides: [4, 5, 6] };
    let blocks = |zeros| {
        alone(Call::Blocks(BlockCall {
            sizes: [7, 8],
            bits: 4,
            block: 32,
            scales: Float::F16,
            zeros,
        }))
    };
    let filter = Filter { sizes: [1, 2, 3, 4], groups: 5, method: Method::Depthwise };
    let layout =
        ConvLayout { images: 6, slides: [Slide::pointwise(7); 2], filter, strides: [8; 4] };
    let conv = |bias| ConvCall { layout, bias, residual: None, activation: None };
    pin(
        3,
        vec![
            (alone(Call::PackIntegers(matrices)), "03010201000a00010203040506"),
            (
                alone(Call::Integer(product.into())),
                "03010201000b0102030101fd01fe030204010100050000010101020001fd01fe03",
            ),
            (alone(Call::Range), "03010201000c"),
            (alone(Call::Widen(Byte::I8)), "03010201000d01"),
            (blocks(ZeroPoints::Middle), "03010201000e070804200100"),
            (blocks(ZeroPoints::Codes), "03010201000e070804200101"),
            (blocks(ZeroPoints::Floats), "03010201000e070804200102"),
            (
                alone(Call::Convs(vec![conv(true), conv(false)])),
                "03010201000f02\
                 06070701010101000707010101010001020304050108080808010000\
                 06070701010101000707010101010001020304050108080808000000",
            ),
        ],
    );
    // Programs declare these sizes.
    let lens = [[1, 1, 1], [3, 65, 1025]].map(IntegerMatrices::packed_len);
    assert_eq!(lens, [64 * 19, 3 * 128 * (17 * 17 + 3)]);
}

#[test]
fn version_4() {
    let table =
        |encoding| alone(Call::LookUp(MatrixCall { encoding, sizes: [2, 3], layer: Some(4) }));
    let step = |page, ropes| {
        let layout = StepLayout { tokens: 2, heads: [3, 4], width: 5, cells: 6, page };
        let call = StepCall { layout, cache: Float::F16, ropes, scale: 0.5, window: 8 };
        alone(Call::Step(call.into()))
    };
    pin(
        4,
        vec![
            (table(Encoding::Q5), "0301020100040402030104"),
            (table(Encoding::Q4K), "0301020100040502030104"),
            (table(Encoding::Q5K), "0301020100040602030104"),
            (table(Encoding::Q6K), "0301020100040702030104"),
            (step(None, [None; 2]), "0301020100100203040506000100000000003f08"),
            (
                step(Some(7), [None, Some(ROPE)]),
                "03010201001002030405060107010001401001090000003f08",
            ),
        ],
    );
}

#[test]
fn version_5() {
    let layout = StepLayout { tokens: 2, heads: [3, 4], width: 5, cells: 6, page: None };
    let call = StepCall { layout, cache: Float::F16, ropes: [None; 2], scale: 0.5, window: 8 };
    let capped = alone(Call::CappedStep(call.into(), 2.0));
    pin(5, vec![(capped, "0301020100110203040506000100000000003f0800000040")]);
}

#[test]
fn version_6_for_hybrid_decoders() {
    let layout = StepLayout { tokens: 2, heads: [3, 4], width: 5, cells: 6, page: Some(7) };
    let step = StepCall { layout, cache: Float::F16, ropes: [None; 2], scale: 0.5, window: 8 };
    let options = StepOptions { cap: Some(2.0), stores: 1, has_sinks: true, is_mutual: false };
    let stateful = |layer| alone(Call::Stateful(StatefulCall { tokens: 2, layer }));
    let table = |encoding| alone(Call::LookUp(MatrixCall { encoding, sizes: [2, 3], layer: None }));
    pin(
        6,
        vec![
            (
                alone(Call::WiderStep(step.into(), options)),
                "03010201001f020304050601070100000000003f080100000040010100",
            ),
            (stateful(Stateful::Conv { width: 3, taps: 4, silu: true }), "0301020100200200030401"),
            (
                stateful(Stateful::Delta { heads: [3, 6], widths: [4, 5], tiled: true }),
                "03010201002002010306040501",
            ),
            (table(Encoding::Q4_1), "0301020100040a020300"),
            (table(Encoding::MXFP4), "03010201000410020300"),
            (table(Encoding::Fp8G128), "03010201000417020300"),
        ],
    );
}

#[test]
fn version_6() {
    use {BinaryInstruction::*, Instruction::*, UnaryInstruction as U};
    let access = Access { start: 1, walks: vec![Walk::Stride(-2), Walk::Table(vec![0, 3])] };
    let unary =
        [U::Abs, U::Sqrt, U::Exp, U::Tanh, U::Floor, U::Round, U::Activation(Activation::Silu)];
    let binary = [Add, Subtract, Multiply, Divide, Maximum, Minimum, Less, LessOrEqual, Equal];
    let code = [Read(4, access.clone()), Number(5), Select([6, 7, 8])].into_iter();
    let code =
        code.chain(unary.map(|it| Unary(it, 9))).chain(binary.map(|it| Binary(it, [10, 11])));
    let nest = Nest { sizes: vec![12, 2], out: access, code: code.collect() };
    let operands = vec![Element::Float(Float::F16), Element::Byte(Byte::I8), Element::Bool];
    let map = |fold, operands, nests| alone(Call::Map(MapCall { operands, fold, nests }.into()));
    let filter = Filter::matrix([2, 4], Method::BF16);
    let pack = PackCall { filter, float: Float::F32, strides: [4, 1, 0, 0], scaled: false };
    let table = MatrixCall { encoding: Encoding::PackedBF16, sizes: [2, 4], layer: None };
    let (inputs, outputs) = (vec![None, Some(3..4)], vec![Some(5..6)]);
    let staging = Some(Staging { bytes: 7, is_first: true, is_last: false, inputs, outputs });
    pin(
        6,
        vec![
            (
                Description { staging, ..alone(Call::Range) },
                "03010201000c00070100020001030401010506",
            ),
            (
                map(None, operands, vec![nest]),
                "0301020100120300010101020001020c02020200030102000613000402020003010200060105040607080200090201090202090203090204090205090206010903000a0b03010a0b03020a0b03030a0b03040a0b03050a0b03060a0b03070a0b03080a0b",
            ),
            (map(Some(Fold::Sum), vec![], vec![]), "03010201001200010000"),
            (map(Some(Fold::Max), vec![], vec![]), "03010201001200010100"),
            (map(Some(Fold::Min), vec![], vec![]), "03010201001200010200"),
            (alone(Call::Pack(pack.into())), "030102010007020401010104000401000000"),
            (alone(Call::LookUp(table)), "03010201000408020400"),
        ],
    );
}

#[test]
fn version_6_of_bytes_and_sequences() {
    use ByteStep::*;
    let (slides, limits) = ([Slide::pointwise(2); 2], QuantizeCall { low: -3, high: 4 });
    let layout = ConvLayout {
        images: 1,
        slides,
        filter: Filter::matrix([5, 6], Method::Direct),
        strides: [7, 8, 9, 10],
    };
    let steps = vec![Activate(Activation::Silu), Round(limits, Byte::I8), Add, AddBytes(Byte::U8)];
    let bytes = |window, steps| {
        alone(Call::Bytes(
            BytesCall { byte: Byte::I8, window, steps, quantize: Some(limits), table: true }.into(),
        ))
    };
    let conv = ConvCall { layout, bias: true, residual: None, activation: None };
    let pool = PoolLayout { images: 1, slides, channels: 3, pooling: Pooling::Sum };
    let recurrent = |cell| {
        alone(Call::Recurrent(RecurrentCall { cell, sizes: [2, 3, 4], method: Method::BF16 }))
    };
    let table = MatrixCall { encoding: Encoding::Paired, sizes: [2, 4], layer: None };
    let code = vec![Instruction::Binary(BinaryInstruction::Quantize(-1, 2), [3, 4])];
    let nests = vec![Nest { sizes: vec![], out: Access { start: 0, walks: vec![] }, code }];
    pin(
        6,
        vec![
            (
                bytes(ByteWindow::Integers(layout, Byte::U8), steps),
                "03010201001401000102020101010100020201010101000506010101000708090a000400010105080102030001050801",
            ),
            (
                bytes(ByteWindow::Floats(conv), vec![]),
                "03010201001401010102020101010100020201010101000506010101000708090a0100000001050801",
            ),
            (
                bytes(ByteWindow::Pool(pool), vec![]),
                "030102010014010201020201010101000202010101010003010001050801",
            ),
            (recurrent(Cell::Plain), "0301020100150002030404"),
            (recurrent(Cell::Gru), "0301020100150102030404"),
            (recurrent(Cell::Lstm), "0301020100150202030404"),
            (
                alone(Call::LookUps(vec![LookUpCall { table, is_wide: true, ids: [5, 6, 7] }])),
                "030102010016010902040001050607",
            ),
            (
                alone(Call::MapToBytes(MapCall { operands: vec![], fold: None, nests }.into())),
                "03010201001300000100000001030901040304",
            ),
        ],
    );
}

#[test]
fn version_6_of_links() {
    let conv = |method| {
        let filter = Filter { sizes: [4, 2, 3, 3], groups: 2, method };
        let layout = ConvLayout {
            images: 1,
            slides: [Slide::pointwise(2); 2],
            filter,
            strides: [7, 8, 9, 10],
        };
        ConvCall { layout, bias: true, residual: None, activation: None }
    };
    let linked = |input| {
        alone(Call::Linked(LinkedCall { input, conv: conv(Method::Direct), narrows: true }.into()))
    };
    let layout = AttentionLayout {
        queries: [1, 2, 3],
        keys: [4, 5],
        widths: [6, 7],
        strides: [[8; 3]; 3],
        heads_inside: true,
    };
    let attention = AttentionCall {
        layout,
        keys: Float::F32,
        values: Float::F16,
        update: None,
        scale: 0.5,
        window: None,
        mask: None,
    };
    pin(
        6,
        vec![
            (
                linked(LinkedInput::Wide),
                "030102010017000102020101010100020201010101000402030302000708090a01000001",
            ),
            (
                linked(LinkedInput::Narrow),
                "030102010017010102020101010100020201010101000402030302000708090a01000001",
            ),
            (
                linked(LinkedInput::Mapped(MapCall {
                    operands: vec![],
                    fold: None,
                    nests: vec![],
                })),
                "030102010017020000000102020101010100020201010101000402030302000708090a01000001",
            ),
            (
                alone(Call::NarrowAttention(attention.into())),
                "03010201001801020304050607080808080808080808010001000000003f0000",
            ),
            (
                alone(Call::Conv(conv(Method::Grouped).into())),
                "0301020100080102020101010100020201010101000402030302050708090a010000",
            ),
            (
                alone(Call::Conv(conv(Method::Winograd2).into())),
                "0301020100080102020101010100020201010101000402030302020708090a010000",
            ),
        ],
    );
}

#[test]
fn version_6_of_sizes() {
    let access = |start| Access { start, walks: vec![Walk::Stride(2)] };
    let take = Take {
        operand: 0,
        access: access(3),
        indices: 1,
        place: access(4),
        stride: 5,
        rows: COMPUTED + 3,
    };
    let nest =
        Nest { sizes: vec![COMPUTED], out: access(0), code: vec![Instruction::Take(take.into())] };
    let map =
        MapCall { operands: vec![Element::Bool, Element::Index], fold: None, nests: vec![nest] };
    let steps = vec![
        SizeStep::Given(2, 9),
        SizeStep::Number(-7),
        SizeStep::Add([0, 1]),
        SizeStep::Multiply([2, 0]),
    ];
    pin(
        6,
        vec![
            (
                alone(Call::Sized(
                    SizedCall { call: Call::Map(map.into()), steps, outputs: vec![8] }.into(),
                )),
                "03010201001912020203000101808080808080808001000100040105000601000401080100040583808080808080800104010209000d0200010302000108",
            ),
            (
                alone(Call::Copy(CopyCall { loops: vec![[2, 3, 4]], run: 5 })),
                "03010201001a0102030405",
            ),
            (alone(Call::Positions), "03010201001b"),
            (alone(Call::Suppress([2, 3])), "03010201001c0203"),
            (
                alone(Call::Trees(TreesCall { features: 2, width: 3, period: 4 })),
                "03010201001d020304",
            ),
            (alone(Call::Largest([2, 3, 4])), "03010201001e020304"),
        ],
    );
}

#[test]
fn plans() {
    use {BinaryStep::*, Derivation::*, UnaryStep::*};
    let unary = [Convert, Negate, Abs, Sqrt, Rsqrt, Exp, Log, Tanh].map(Unary);
    let binary = [Add, Subtract, Multiply, Divide, Maximum, Minimum].map(Binary);
    let others = [
        Weight(1),
        Constant(vec![2]),
        View { start: 3, strides: vec![-4] },
        Sum(vec![5]),
        Concat(6),
        Join,
        Kernel(vec![7]),
    ];
    let step = |derivation| Step {
        derivation,
        operands: vec![8],
        float: Some(Float::F16),
        sizes: vec![9],
    };
    let steps = others.into_iter().chain(unary).chain(binary).map(step).collect();
    let plan = Plan {
        steps,
        arguments: vec![Argument::Parameter(10), Argument::Derived(11)],
        workspace: 0,
    };
    assert_eq!(
        hex(&plan.encode()),
        "150001010801010109010102010801010109020301070108010101090501050108010101090606010801010109070108010101090801070108010101090300010801010109030101080101010903020108010101090303010801010109030401080101010903050108010101090306010801010109030701080101010904000108010101090401010801010109040201080101010904030108010101090404010801010109040501080101010902000a010b"
    );
    assert_eq!(Plan::decode(&plan.encode()), Some(plan));
    let bare =
        |derivation| Step { derivation, operands: Vec::new(), float: None, sizes: Vec::new() };
    let plan = Plan {
        steps: [Derivation::Fp8Scales, Derivation::Fp8].map(bare).into(),
        ..Plan::default()
    };
    assert_eq!((hex(&plan.encode()), plan.version()), ("02090000000a00000000".into(), 6));
    let plan = Plan { workspace: 5, ..Plan::default() };
    assert_eq!((hex(&plan.encode()), plan.version()), ("000005".into(), 6));
    assert_eq!(Plan::decode(&plan.encode()), Some(plan));
}

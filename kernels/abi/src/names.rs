//! What profiles and errors call a kernel. The wording may change.

use std::fmt;

use crate::*;

/// The name in a profile, such as `rms_norm, matmul q4_0[1536, 576] silu * q4_0[1536, 576]`.
impl fmt::Display for Description {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(&Feeder { norm, branch }) = self.feeders.first() else { return self.call.fmt(f) };
        let first = Call::Project { norm, branches: vec![branch] };
        match self.feeders.len() {
            1 => write!(f, "{first}, {}", self.call),
            more => write!(f, "{first}, and a chain of {more} more"),
        }
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Call::Project { norm, branches } => {
                norm.map_or(Ok(()), |norm| write!(f, "{norm}, "))?;
                let branches: Vec<String> = branches.iter().map(BranchCall::to_string).collect();
                write!(f, "matmul {}", branches.join(" and "))
            }
            Call::Norm(norm) => norm.fmt(f),
            Call::Attention(call) => {
                let AttentionCall { layout, update, .. } = &**call;
                if let Some(UpdateCall { ropes, .. }) = update {
                    let rope = if ropes.iter().any(Option::is_some) { "rope, " } else { "" };
                    write!(f, "{rope}cache update, ")?;
                }
                let AttentionLayout { queries: [_, heads, len], keys: [_, span], .. } = layout;
                write!(f, "attention, {heads} heads, {len} by {span}")
            }
            Call::NarrowAttention(call) => write!(f, "{} in bf16", Call::Attention(call.clone())),
            Call::Linked(call) => {
                match &call.input {
                    LinkedInput::Wide => Ok(()),
                    LinkedInput::Narrow => f.write_str("from bf16, "),
                    LinkedInput::Mapped(map) => write!(f, "{map}, then "),
                }?;
                write!(f, "{}{}", call.conv, if call.narrows { ", to bf16" } else { "" })
            }
            Call::Step(call) => {
                let StepLayout { tokens, heads: [heads, _], cells, page, .. } = call.layout;
                let rope = if call.ropes.iter().any(Option::is_some) { "rope, " } else { "" };
                let paged = if page.is_some() { " in pages" } else { "" };
                write!(
                    f,
                    "{rope}cache update, attention, {heads} heads, {tokens} by {cells}{paged}"
                )
            }
            Call::CappedStep(call, cap) => {
                write!(f, "{}, capped at {cap}", Call::Step(call.clone()))
            }
            Call::WiderStep(call, options) => {
                let plain = Call::Step(call.clone()).to_string();
                f.write_str(&if options.stores == 0 {
                    plain.replace("cache update, ", "")
                } else {
                    plain
                })?;
                f.write_str(if options.has_sinks { ", with sinks" } else { "" })
            }
            Call::Stateful(crate::StatefulCall { tokens, layer }) => match layer {
                crate::Stateful::Conv { width, .. } => {
                    write!(f, "causal convolution, {tokens} by {width}")
                }
                crate::Stateful::Delta { heads, .. } => {
                    write!(f, "delta rule, {} heads, {tokens} tokens", heads[1])
                }
            },
            Call::Sized(call) => {
                let most = call
                    .resolved(&Description::new(Vec::new(), Vec::new(), Call::Range), &|_| {
                        Some(i64::MAX)
                    });
                most.map_or(Ok(()), |most| write!(f, "{}, or less", most.description.call))
            }
            Call::Copy(_) => f.write_str("padding"),
            Call::Positions => f.write_str("true positions"),
            Call::Largest([_, len, count]) => write!(f, "largest {count} of {len}"),
            Call::Suppress([groups, boxes]) => write!(f, "suppression, {groups} groups of {boxes}"),
            Call::Trees(_) => f.write_str("trees"),
            Call::Rope(_) => f.write_str("rope"),
            Call::LookUp(table) => write!(f, "embedding {table}"),
            Call::Write(_) => f.write_str("cache update"),
            Call::Dot(layout) => {
                let ([rows, columns, depth], [left, right]) = (layout.sizes, layout.floats);
                let batch: usize =
                    layout.batch.iter().map(|axis| axis[0]).fold(1, usize::saturating_mul);
                write!(f, "dot {left}[{rows}, {depth}] by {right}[{depth}, {columns}]")?;
                if batch > 1 { write!(f, ", batch of {batch}") } else { Ok(()) }
            }
            Call::Pack(call) => write!(f, "pack {}{:?}", call.float, call.filter.sizes),
            Call::Conv(call) => call.fmt(f),
            Call::Convs(calls) => {
                f.write_str(&Vec::from_iter(calls.iter().map(ConvCall::to_string)).join(", then "))
            }
            Call::Pool(layout) => {
                let kind = if layout.pooling == Pooling::Max { "max" } else { "sum" };
                let [down, across] = layout.slides.map(|slide| slide.taps);
                write!(f, "{kind} pool {down}x{across}, {} channels", layout.channels)?;
                motion(f, &layout.slides)
            }
            Call::PackIntegers(IntegerMatrices { byte, sizes, .. }) => {
                write!(f, "pack {byte}{sizes:?}")
            }
            Call::Integer(call) => call.fmt(f),
            Call::Map(call) => call.fmt(f),
            Call::MapToBytes(call) => write!(f, "{call}, to bytes"),
            Call::Bytes(call) => call.fmt(f),
            Call::Recurrent(RecurrentCall { cell, sizes: [steps, _, width], method }) => {
                let kind = if *method == Method::BF16 { " in bf16" } else { "" };
                write!(f, "{}{kind}, {steps} steps of {width}", format!("{cell:?}").to_lowercase())
            }
            Call::LookUps(calls) => {
                calls.first().map_or(Ok(()), |first| Call::LookUp(first.table).fmt(f))?;
                if calls.len() > 1 { write!(f, " and {} more", calls.len() - 1) } else { Ok(()) }
            }
            Call::Range => f.write_str("min and max"),
            Call::Widen(byte) => write!(f, "widen {byte}"),
            Call::Blocks(BlockCall { sizes, bits, block, .. }) => {
                write!(f, "matmul u{bits}{sizes:?} in blocks of {block}")
            }
        }
    }
}

impl fmt::Display for MapCall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(largest) = self.nests.iter().max_by_key(|it| it.turns()) else { return Ok(()) };
        let ops = largest.code.iter().filter(|it| !it.operands().is_empty()).count();
        let kind = match self.fold {
            Some(Fold::Sum) => "sum",
            Some(Fold::Max) => "max",
            Some(Fold::Min) => "min",
            None if ops == 0 => "copy",
            None => "map",
        };
        write!(f, "{kind} {:?}", largest.sizes)?;
        if ops > 0 {
            write!(f, ", {ops} op{}", if ops > 1 { "s" } else { "" })?;
        }
        if self.nests.len() > 1 { write!(f, ", 1 of {} parts", self.nests.len()) } else { Ok(()) }
    }
}

impl fmt::Display for IntegerCall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [batch, _, depth] = self.sizes;
        f.write_str(if self.quantize.is_some() { "quantize, matmul" } else { "matmul" })?;
        for (index, branch) in self.branches.iter().enumerate() {
            let and = if index > 0 { " and" } else { "" };
            write!(f, "{and} {}[{}, {depth}]", branch.byte, branch.outputs)?;
            f.write_str(if branch.offsets { " + offset" } else { "" })?;
            let Some(RescaleCall { bias, activation, residual, quantize }) = branch.rescale else {
                continue;
            };
            f.write_str(if bias { " * scale + bias" } else { " * scale" })?;
            activation.map_or(Ok(()), |activation| write!(f, " {activation}"))?;
            f.write_str(if residual { " + residual" } else { "" })?;
            f.write_str(if quantize.is_some() { " quantize" } else { "" })?;
        }
        if batch > 1 { write!(f, ", batch of {batch}") } else { Ok(()) }
    }
}

impl fmt::Display for BytesCall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.window {
            ByteWindow::Integers(ConvLayout { filter: Filter { sizes, .. }, slides, .. }, byte) => {
                if slides == [Slide::pointwise(1); 2] {
                    write!(f, "matmul {byte}{:?}", &sizes[..2])?;
                } else {
                    write!(f, "conv {byte}{sizes:?}")?;
                    motion(f, &slides)?;
                }
            }
            ByteWindow::Floats(call) => write!(f, "widen, {call}")?,
            ByteWindow::Pool(layout) => write!(f, "widen, {}", Call::Pool(layout.into()))?,
        }
        for step in &self.steps {
            match step {
                ByteStep::Activate(activation) => write!(f, " {activation}")?,
                ByteStep::Round(..) => f.write_str(" round")?,
                ByteStep::Add => f.write_str(" + residual")?,
                ByteStep::AddBytes(byte) => write!(f, " + {byte} residual")?,
            }
        }
        f.write_str(if self.quantize.is_some() { " quantize" } else { "" })?;
        f.write_str(if self.table { " look up" } else { "" })
    }
}

impl fmt::Display for Byte {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Byte::U8 { "u8" } else { "i8" })
    }
}

impl fmt::Display for NormCall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.centered { "layer_norm" } else { "rms_norm" })
    }
}

impl fmt::Display for BranchCall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let bias = |affine: &AffineCall| if affine.bias.is_some() { " + bias" } else { "" };
        write!(f, "{}{}", self.affine.matrix, bias(&self.affine))?;
        self.activation.map_or(Ok(()), |activation| write!(f, " {activation}"))?;
        self.factor.map_or(Ok(()), |factor| write!(f, " * {}{}", factor.matrix, bias(&factor)))?;
        f.write_str(if self.residual { " + residual" } else { "" })
    }
}

impl fmt::Display for MatrixCall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.encoding {
            Encoding::Dense(float) | Encoding::Packed(float) => float.fmt(f)?,
            Encoding::PackedBF16 | Encoding::Paired => f.write_str("in bf16 ")?,
            other => other.blocks().map_or(Ok(()), |format| format.fmt(f))?,
        }
        write!(f, "{:?}", self.sizes)
    }
}

impl fmt::Display for ConvCall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Filter { sizes, groups, method } = self.layout.filter;
        match method {
            Method::Direct | Method::BF16 | Method::Grouped => {
                write!(
                    f,
                    "conv {}{sizes:?}",
                    if method == Method::BF16 { "in bf16 " } else { "" }
                )?;
                if groups > 1 { write!(f, " in {groups} groups") } else { Ok(()) }
            }
            Method::Depthwise => write!(f, "depthwise conv {sizes:?}"),
            Method::Winograd2 | Method::Winograd4 => write!(f, "winograd conv {sizes:?}"),
        }?;
        motion(f, &self.layout.slides)?;
        let residual = |place| if self.residual == Some(place) { " + residual" } else { "" };
        let bias = if self.bias { " + bias" } else { "" };
        write!(f, "{bias}{}", residual(Residual::BeforeActivation))?;
        self.activation.map_or(Ok(()), |activation| write!(f, " {activation}"))?;
        f.write_str(residual(Residual::AfterActivation))
    }
}

fn motion(f: &mut fmt::Formatter<'_>, [down, across]: &[Slide; 2]) -> fmt::Result {
    write!(f, ", {}x{} to {}x{}", down.inputs, across.inputs, down.outputs, across.outputs)
}

impl fmt::Display for Float {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Float::F32 => "f32",
            Float::F16 => "f16",
            Float::BF16 => "bf16",
        })
    }
}

impl fmt::Display for Activation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Activation::Relu => "relu",
            Activation::Silu => "silu",
            Activation::Gelu => "gelu",
            Activation::GeluTanh => "gelu_tanh",
            Activation::QuickGelu => "quick_gelu",
            Activation::Clamp(..) => "clamp",
            Activation::LeakyRelu(_) => "leaky_relu",
            Activation::HardSigmoid => "hard_sigmoid",
            Activation::HardSwish => "hard_swish",
            Activation::Sigmoid => "sigmoid",
        })
    }
}

//! The fields that lifting reads of XLA's `HloProto`.

use bytes::Bytes;
use prost::Message;

#[derive(Message)]
pub(super) struct Hlo {
    #[prost(message, required, tag = "1")]
    pub module: Module,
}

#[derive(Message)]
pub(super) struct Module {
    #[prost(message, repeated, tag = "3")]
    pub computations: Vec<Computation>,
    #[prost(int64, tag = "6")]
    pub entry: i64,
    #[prost(message, required, tag = "8")]
    pub aliases: Aliases,
    #[prost(message, required, tag = "18")]
    pub donors: Donors,
}

#[derive(Message)]
pub(super) struct Aliases {
    #[prost(message, repeated, tag = "1")]
    pub entries: Vec<Alias>,
}

/// A result that has the memory of a parameter, or of a custom call's operand.
#[derive(Message)]
pub(super) struct Alias {
    #[prost(uint64, repeated, tag = "1")]
    pub result: Vec<u64>,
    #[prost(uint64, tag = "2")]
    pub parameter: u64,
}

#[derive(Message)]
pub(super) struct Donors {
    #[prost(message, repeated, tag = "1")]
    pub entries: Vec<Donor>,
}

/// A parameter whose memory any result may have.
#[derive(Message)]
pub(super) struct Donor {
    #[prost(uint64, tag = "1")]
    pub parameter: u64,
}

/// Its instructions come after their operands.
#[derive(Message)]
pub(super) struct Computation {
    #[prost(message, repeated, tag = "2")]
    pub instructions: Vec<Instruction>,
    #[prost(int64, tag = "5")]
    pub id: i64,
    #[prost(int64, tag = "6")]
    pub root: i64,
}

#[derive(Message)]
pub(super) struct Instruction {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(string, tag = "2")]
    pub opcode: String,
    #[prost(message, required, tag = "3")]
    pub shape: Type,
    #[prost(message, required, tag = "7")]
    pub metadata: Metadata,
    #[prost(message, optional, boxed, tag = "8")]
    pub literal: Option<Box<Literal>>,
    #[prost(uint64, tag = "9")]
    pub parameter: u64,
    #[prost(uint64, tag = "13")]
    pub tuple_index: u64,
    #[prost(uint64, repeated, tag = "14")]
    pub axes: Vec<u64>,
    #[prost(message, required, tag = "15")]
    pub window: Window,
    #[prost(message, optional, boxed, tag = "16")]
    pub conv: Option<Box<ConvAxes>>,
    #[prost(message, repeated, tag = "17")]
    pub slice: Vec<Range>,
    #[prost(uint32, tag = "18")]
    pub exponent_bits: u32,
    #[prost(uint32, tag = "19")]
    pub mantissa_bits: u32,
    #[prost(message, required, tag = "21")]
    pub padding: Padding,
    #[prost(int32, tag = "23")]
    pub distribution: i32,
    #[prost(float, tag = "24")]
    pub epsilon: f32,
    #[prost(uint64, tag = "25")]
    pub feature_axis: u64,
    #[prost(string, tag = "28")]
    pub target: String,
    #[prost(message, optional, boxed, tag = "30")]
    pub dot: Option<Box<DotAxes>>,
    #[prost(int32, tag = "31")]
    pub fft: i32,
    #[prost(uint64, repeated, tag = "32")]
    pub fft_lengths: Vec<u64>,
    #[prost(message, optional, boxed, tag = "33")]
    pub gather: Option<Box<Slices>>,
    #[prost(uint64, repeated, tag = "34")]
    pub slice_sizes: Vec<u64>,
    #[prost(int64, tag = "35")]
    pub id: i64,
    #[prost(int64, repeated, tag = "36")]
    pub operands: Vec<i64>,
    #[prost(int64, repeated, tag = "37")]
    pub predecessors: Vec<i64>,
    #[prost(int64, repeated, tag = "38")]
    pub callees: Vec<i64>,
    #[prost(bytes = "bytes", tag = "43")]
    pub config: Bytes,
    #[prost(message, optional, boxed, tag = "48")]
    pub scatter: Option<Box<Slices>>,
    #[prost(uint64, tag = "50")]
    pub feature_groups: u64,
    #[prost(message, required, tag = "51")]
    pub precision: Precisions,
    #[prost(bool, tag = "56")]
    pub has_layouts: bool,
    #[prost(message, repeated, tag = "57")]
    pub operand_layouts: Vec<Type>,
    #[prost(uint64, tag = "58")]
    pub batch_groups: u64,
    #[prost(message, required, tag = "59")]
    pub solve: Solve,
    #[prost(message, required, tag = "62")]
    pub cholesky: Cholesky,
    #[prost(string, tag = "63")]
    pub direction: String,
    #[prost(bool, tag = "65")]
    pub side_effects: bool,
    #[prost(int32, tag = "70")]
    pub algorithm: i32,
    #[prost(string, tag = "72")]
    pub comparison: String,
    #[prost(message, repeated, tag = "74")]
    pub aliases: Vec<Alias>,
    #[prost(int32, tag = "77")]
    pub api_version: i32,
    #[prost(bool, tag = "85")]
    pub largest: bool,
}

#[derive(Message)]
pub(super) struct Type {
    #[prost(uint32, tag = "2")]
    pub element: u32,
    #[prost(uint64, repeated, tag = "3")]
    pub sizes: Vec<u64>,
    #[prost(message, repeated, tag = "4")]
    pub tuple: Vec<Type>,
    #[prost(message, required, tag = "5")]
    pub layout: Layout,
    #[prost(bool, repeated, tag = "6")]
    pub dynamic: Vec<bool>,
}

#[derive(Message)]
pub(super) struct Layout {
    #[prost(uint64, repeated, tag = "1")]
    pub minor_to_major: Vec<u64>,
}

#[derive(Message)]
pub(super) struct Metadata {
    #[prost(string, tag = "2")]
    pub op_name: String,
}

/// Packed bools and floats are their little-endian bytes, so they are read as those.
#[derive(Message)]
pub(super) struct Literal {
    #[prost(message, required, tag = "1")]
    pub shape: Type,
    #[prost(bytes = "bytes", tag = "2")]
    pub bools: Bytes,
    #[prost(bytes = "bytes", tag = "3")]
    pub u8s: Bytes,
    #[prost(int32, repeated, tag = "4")]
    pub i32s: Vec<i32>,
    #[prost(int64, repeated, tag = "5")]
    pub i64s: Vec<i64>,
    #[prost(uint32, repeated, tag = "6")]
    pub u32s: Vec<u32>,
    #[prost(uint64, repeated, tag = "7")]
    pub u64s: Vec<u64>,
    #[prost(bytes = "bytes", tag = "8")]
    pub f32s: Bytes,
    #[prost(bytes = "bytes", tag = "9")]
    pub f64s: Bytes,
    #[prost(bytes = "bytes", tag = "11")]
    pub f16s: Bytes,
    #[prost(bytes = "bytes", tag = "12")]
    pub c64s: Bytes,
    #[prost(bytes = "bytes", tag = "13")]
    pub bf16s: Bytes,
    #[prost(bytes = "bytes", tag = "15")]
    pub i8s: Bytes,
    #[prost(bytes = "bytes", tag = "16")]
    pub u16s: Bytes,
    #[prost(bytes = "bytes", tag = "17")]
    pub i16s: Bytes,
    #[prost(bytes = "bytes", tag = "18")]
    pub c128s: Bytes,
    #[prost(bytes = "bytes", tag = "19")]
    pub f8e5m2s: Bytes,
    #[prost(bytes = "bytes", tag = "20")]
    pub f8e4m3fns: Bytes,
    #[prost(bytes = "bytes", tag = "21")]
    pub i4s: Bytes,
    #[prost(bytes = "bytes", tag = "22")]
    pub u4s: Bytes,
}

#[derive(Message)]
pub(super) struct Window {
    #[prost(message, repeated, tag = "1")]
    pub axes: Vec<WindowAxis>,
}

#[derive(Message)]
pub(super) struct WindowAxis {
    #[prost(uint64, tag = "1")]
    pub size: u64,
    #[prost(uint64, tag = "2")]
    pub stride: u64,
    #[prost(int64, tag = "3")]
    pub low: i64,
    #[prost(int64, tag = "4")]
    pub high: i64,
    #[prost(uint64, tag = "5")]
    pub dilation: u64,
    #[prost(uint64, tag = "6")]
    pub spread: u64,
    #[prost(bool, tag = "7")]
    pub reversed: bool,
}

#[derive(Message)]
pub(super) struct ConvAxes {
    #[prost(uint64, tag = "3")]
    pub filter_inputs: u64,
    #[prost(uint64, tag = "4")]
    pub filter_outputs: u64,
    #[prost(uint64, repeated, tag = "6")]
    pub filter_spatial: Vec<u64>,
    #[prost(uint64, tag = "7")]
    pub input_batch: u64,
    #[prost(uint64, tag = "8")]
    pub input_features: u64,
    #[prost(uint64, tag = "9")]
    pub output_batch: u64,
    #[prost(uint64, tag = "10")]
    pub output_features: u64,
    #[prost(uint64, repeated, tag = "11")]
    pub input_spatial: Vec<u64>,
    #[prost(uint64, repeated, tag = "12")]
    pub output_spatial: Vec<u64>,
}

#[derive(Message)]
pub(super) struct Range {
    #[prost(uint64, tag = "1")]
    pub start: u64,
    #[prost(uint64, tag = "2")]
    pub limit: u64,
    #[prost(uint64, tag = "3")]
    pub step: u64,
}

#[derive(Message)]
pub(super) struct Padding {
    #[prost(message, repeated, tag = "1")]
    pub axes: Vec<PaddedAxis>,
}

#[derive(Message)]
pub(super) struct PaddedAxis {
    #[prost(int64, tag = "1")]
    pub low: i64,
    #[prost(int64, tag = "2")]
    pub high: i64,
    #[prost(uint64, tag = "3")]
    pub interior: u64,
}

#[derive(Message)]
pub(super) struct DotAxes {
    #[prost(uint64, repeated, tag = "1")]
    pub left_summed: Vec<u64>,
    #[prost(uint64, repeated, tag = "2")]
    pub right_summed: Vec<u64>,
    #[prost(uint64, repeated, tag = "3")]
    pub left_batch: Vec<u64>,
    #[prost(uint64, repeated, tag = "4")]
    pub right_batch: Vec<u64>,
}

/// The axes of a gather or a scatter, whose messages agree.
#[derive(Message)]
pub(super) struct Slices {
    #[prost(uint64, repeated, tag = "1")]
    pub kept: Vec<u64>,
    #[prost(uint64, repeated, tag = "2")]
    pub collapsed: Vec<u64>,
    #[prost(uint64, repeated, tag = "3")]
    pub addressed: Vec<u64>,
    #[prost(uint64, tag = "4")]
    pub coordinates: u64,
    #[prost(uint64, repeated, tag = "5")]
    pub array_batch: Vec<u64>,
    #[prost(uint64, repeated, tag = "6")]
    pub indices_batch: Vec<u64>,
}

#[derive(Message)]
pub(super) struct Precisions {
    #[prost(int32, repeated, tag = "1")]
    pub operands: Vec<i32>,
    #[prost(int32, tag = "2")]
    pub algorithm: i32,
}

#[derive(Message)]
pub(super) struct Solve {
    #[prost(bool, tag = "1")]
    pub left: bool,
    #[prost(bool, tag = "2")]
    pub lower: bool,
    #[prost(bool, tag = "3")]
    pub unit_diagonal: bool,
    #[prost(int32, tag = "4")]
    pub transpose: i32,
}

#[derive(Message)]
pub(super) struct Cholesky {
    #[prost(bool, tag = "1")]
    pub lower: bool,
}

/// The element type of a tuple.
pub(super) const TUPLE: u32 = 13;

impl Type {
    pub fn is_row_major(&self) -> bool {
        self.layout.minor_to_major.iter().rev().is_sorted()
            && self.tuple.iter().all(Type::is_row_major)
    }
}

pub(super) fn list(values: &[u64]) -> Vec<usize> {
    values.iter().map(|&value| value as usize).collect()
}

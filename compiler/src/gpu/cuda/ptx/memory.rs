//! Loads, stores and copies.

use std::fmt::{self, Display};

use zmlc_kernel_abi::Float;

use super::{Int, Real, TEXT, Test, braces, fresh, line, made};

/// A place in memory.
pub(crate) trait Address: Copy + Display {
    /// How to load from it, and how to store there.
    fn instructions(self) -> [&'static str; 2];

    /// Further by `index * stride` bytes.
    fn at(self, index: Int, stride: usize) -> Self;

    /// Further by so many bytes.
    fn plus(self, bytes: usize) -> Self;

    /// 1, 2 or 4 words, aligned as a whole.
    fn words<const N: usize>(self) -> [Int; N] {
        let (words, vector) = ([(); N].map(|()| Int::Register(fresh())), vector(N));
        line(format_args!("{}{vector}.b32 {}, {self};", self.instructions()[0], braces(&words)));
        words
    }

    fn reals<const N: usize>(self) -> [Real; N] {
        self.words().map(Real)
    }

    /// An unsigned integer of 1, 2 or 4 bytes.
    fn unsigned(self, bytes: usize) -> Int {
        made(&format!("{}.u{}", self.instructions()[0], 8 * bytes), &[&self])
    }

    fn real(self, float: Float) -> Real {
        self.unsigned(float.size()).widened(float)[0]
    }

    fn store(self, guard: Option<Test>, words: &[Int]) {
        self.store_as(guard, &format!("{}.b32", vector(words.len())), words);
    }

    fn store_real(self, guard: Option<Test>, value: Real, float: Float) {
        let kind = if float == Float::F32 { ".b32" } else { ".u16" };
        self.store_as(guard, kind, &[value.narrowed(value, float)]);
    }

    /// Two numbers, aligned as a whole.
    fn store_pair(self, guard: Option<Test>, [low, high]: [Real; 2], float: Float) {
        match float {
            Float::F32 => self.store(guard, &[low.0, high.0]),
            _ => self.store(guard, &[low.narrowed(high, float)]),
        }
    }

    fn store_as(self, guard: Option<Test>, kind: &str, words: &[Int]) {
        let guard = prefix(guard);
        line(format_args!("{guard}{}{kind} {self}, {};", self.instructions()[1], braces(words)));
    }
}

fn prefix(guard: Option<Test>) -> String {
    guard.map_or(String::new(), |test| format!("@{test} "))
}

fn vector(words: usize) -> String {
    if words == 1 { String::new() } else { format!(".v{words}") }
}

#[derive(Clone, Copy)]
pub(crate) struct Shared(Int, usize);

#[derive(Clone, Copy)]
pub(crate) struct Global {
    register: usize,
    offset: usize,
    load: &'static str,
}

impl Shared {
    pub(super) fn start() -> Shared {
        Shared(made("mov.u32", &[&"memory"]), 0)
    }

    /// Starts to copy 16 bytes here, or zeros unless `is_inside`. `from` must lie in its buffer even then.
    pub fn copy(self, guard: Option<Test>, from: Global, is_inside: Test) {
        let (guard, taken) = (prefix(guard), is_inside.pick(16, 0));
        line(format_args!("{guard}cp.async.cg.shared.global {self}, {from}, 16, {taken};"));
    }

    /// Four matrices of 8 by 8 halves, whose rows the lanes name in order. Of each, lane `4 * row + word` gets that word of that row.
    pub fn matrices(self, transposed: bool) -> [Int; 4] {
        let words = [(); 4].map(|()| Int::Register(fresh()));
        let (order, list) = (if transposed { ".trans" } else { "" }, braces(&words));
        line(format_args!("ldmatrix.sync.aligned.m8n8.x4{order}.shared.b16 {list}, {self};"));
        words
    }
}

/// Waits for the copies of all the block's threads.
pub(crate) fn await_copies() {
    line(format_args!("cp.async.wait_all;"));
    super::sync_block();
}

impl Global {
    /// The next buffer. It is taken not to change while the kernel runs.
    pub fn parameter() -> Global {
        let (at, register) = (TEXT.with_borrow(|text| text.parameters), fresh());
        TEXT.with_borrow_mut(|text| text.parameters += 1);
        line(format_args!("ld.param.u64 %a{register}, [buffer{at}];"));
        Global { register, offset: 0, load: "ld.global.nc" }
    }

    /// For what the kernel also writes. Its loads stay between their barriers.
    pub fn changing(self) -> Global {
        Global { load: "ld.global", ..self }
    }

    /// For what is read once, and should not push the rest out of the caches.
    pub fn streamed(self) -> Global {
        Global { load: "ld.global.nc.L1::no_allocate", ..self }
    }
}

impl Display for Shared {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "[{}+{}]", self.0, self.1)
    }
}

impl Display for Global {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "[%a{}+{}]", self.register, self.offset)
    }
}

impl Address for Shared {
    fn instructions(self) -> [&'static str; 2] {
        ["ld.shared", "st.shared"]
    }

    fn at(self, index: Int, stride: usize) -> Shared {
        Shared(self.0 + index * stride, self.1)
    }

    fn plus(self, bytes: usize) -> Shared {
        Shared(self.0, self.1 + bytes)
    }
}

impl Address for Global {
    fn instructions(self) -> [&'static str; 2] {
        [self.load, "st.global"]
    }

    fn at(self, index: Int, stride: usize) -> Global {
        if stride == 0 {
            return self;
        }
        let (register, stride) = (fresh(), Int::from(stride));
        line(format_args!("mad.wide.u32 %a{register}, {index}, {stride}, %a{};", self.register));
        Global { register, ..self }
    }

    fn plus(self, bytes: usize) -> Global {
        Global { offset: self.offset + bytes, ..self }
    }
}

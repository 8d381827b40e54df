//! Shapes and weight names that live for the whole process, which lets a `Tensor` be `Copy`.
//! Each distinct value is stored once, so tracing a model again allocates nothing here.

use std::{
    collections::HashSet,
    hash::Hash,
    sync::{LazyLock, Mutex, PoisonError},
};

use zmlc_runtime::Shape;

type Table<T> = LazyLock<Mutex<HashSet<&'static T>>>;

fn intern<T: Eq + Hash + ?Sized>(table: &Table<T>, value: Box<T>) -> &'static T {
    let mut table = table.lock().unwrap_or_else(PoisonError::into_inner);
    table.get(&*value).copied().unwrap_or_else(|| {
        let kept = &*Box::leak(value);
        table.insert(kept);
        kept
    })
}

pub(crate) fn shape(shape: Shape) -> &'static Shape {
    static SHAPES: Table<Shape> = LazyLock::new(Mutex::default);
    intern(&SHAPES, Box::new(shape))
}

pub(crate) fn text(text: String) -> &'static str {
    static TEXTS: Table<str> = LazyLock::new(Mutex::default);
    intern(&TEXTS, text.into_boxed_str())
}

use zmlc::prelude::*;

#[derive(Module)]
enum NotAStruct {}

#[derive(Module)]
struct RepeatedAxis {
    #[axes(d, d)]
    weight: Tensor,
}

#[derive(Module)]
struct UnknownOption {
    #[module(renamed = "w")]
    weight: Tensor,
}

#[derive(Module)]
struct SkippedButRenamed {
    #[module(skip, rename = "w")]
    eps: f32,
}

#[derive(Module)]
#[axes(d)]
struct AxesOnTheStruct;

#[derive(Tree)]
struct LoadingInATree {
    #[tree(tied = "other")]
    value: Tensor,
}

fn main() {}

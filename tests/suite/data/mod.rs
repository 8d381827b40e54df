//! Tests on the data set in `ZMLC_TEST_DATA`. They are ignored unless `make test-data` runs them.

mod claims;
mod cross;
mod folders;
mod hub_models;
mod mnist;
mod onnx;
mod stablehlo;
mod tools;
mod weights;

use std::path::PathBuf;

fn data(path: &str) -> PathBuf {
    let root = std::env::var_os("ZMLC_TEST_DATA")
        .expect("ZMLC_TEST_DATA must name the test data's folder");
    let path = crate::support::repository("").join(root).join(path);
    assert!(path.exists(), "ZMLC_TEST_DATA is set, but {} does not exist", path.display());
    path
}

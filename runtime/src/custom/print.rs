use std::io::Write;

use zmlc_shape::Escaped;

use super::{AnyIn, CustomOp, OpError};

/// The op behind `Tensor::print`. Every executable starts with one that writes to stderr; bind
/// another to send the text elsewhere.
pub struct Print(Box<dyn Fn(&str) + Send + Sync>);

impl Print {
    /// Hands each message, which has no final newline, to `sink`.
    pub fn to(sink: impl Fn(&str) + Send + Sync + 'static) -> Print {
        Print(Box::new(sink))
    }
}

impl Default for Print {
    fn default() -> Print {
        Print::to(|text| drop(writeln!(std::io::stderr(), "{text}")))
    }
}

impl std::fmt::Debug for Print {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Print")
    }
}

impl CustomOp for Print {
    const NAME: &'static str = "zmlc.print";
    const SIDE_EFFECTS: bool = true;
    type Inputs<'a> = AnyIn<'a>;
    type Outputs<'a> = ();
    /// The heading.
    type Attributes = String;

    fn cpu(&self, value: AnyIn<'_>, (): (), heading: String) -> Result<(), OpError> {
        let separator = if value.dims().len() > 1 { '\n' } else { ' ' };
        self.0(&format!("{} ={separator}{:#}", Escaped(&heading), value.to_array()?));
        Ok(())
    }
}

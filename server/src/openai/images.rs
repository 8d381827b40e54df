//! Images in a chat's messages, which come as data URLs. The server fetches nothing.

use base64::{Engine, engine::general_purpose::STANDARD_PAD_INDIFFERENT};
use zmlc_media::Image;
use zmlc_text::{Error, ImageSettings, Picture, internal::Tile};

use super::fields::Fields;
use crate::failure::Answer;

/// The most in one request.
pub(super) const MOST: usize = 64;

/// A file's content. It is decoded only while it is cut, so a request holds one image's pixels at a time.
pub(super) struct Encoded(Vec<u8>);

impl Encoded {
    /// `name` is that of its message.
    pub fn read(name: &str, url: &str) -> Answer<Encoded> {
        let data = url.strip_prefix("data:").and_then(|it| it.split_once(";base64,"));
        let (_, data) = data.ok_or_else(|| Fields::wrong(name, "has an image whose `url` is not `data:image/...;base64,...`, and the server fetches none"))?;
        STANDARD_PAD_INDIFFERENT
            .decode(data.trim())
            .map(Encoded)
            .map_err(|it| Fields::wrong(name, format!("has an image that is not base64: {it}")))
    }
}

impl Picture for Encoded {
    fn tiles(&self, settings: &ImageSettings) -> zmlc_text::Result<Vec<Tile>> {
        Image::decode(&self.0).map_err(|it| Error::Invalid(it.to_string()))?.tiles(settings)
    }
}

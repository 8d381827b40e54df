use std::{fmt, io::Cursor, path::Path};

use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader, Limits, RgbImage};

use crate::{
    Error, Result,
    source::{Reason, Source},
};

const SOURCE: Source = Source { kind: "the image", limit: 1 << 29 };
const MAX_PIXELS: u64 = 1 << 27;
const MAX_SIDE: u32 = 1 << 16;

/// A picture in 8-bit RGB, of up to 2^27 pixels and 65,536 on a side.
#[derive(Clone, PartialEq, Eq)]
pub struct Image(pub(super) RgbImage);

impl Image {
    /// Reads a PNG, JPEG, WebP, GIF or BMP file of up to 512 MiB, whatever its name. It is turned
    /// upright as its EXIF data says, and any transparency is dropped.
    pub fn open(path: impl AsRef<Path>) -> Result<Image> {
        SOURCE.open(path.as_ref(), decode)
    }

    /// Likewise for a file's content.
    pub fn decode(bytes: &[u8]) -> Result<Image> {
        SOURCE.decode(bytes, decode)
    }

    /// From rows of pixels, the top one first, with three bytes for each.
    pub fn from_rgb(width: u32, height: u32, bytes: Vec<u8>) -> Result<Image> {
        check_size((width, height))
            .map_err(|reason| Error::Invalid(format!("the image is unusable: {reason}")))?;
        let len = bytes.len();
        let image = RgbImage::from_raw(width, height, bytes)
            .filter(|_| len == 3 * width as usize * height as usize);
        image.map(Image).ok_or_else(|| {
            Error::Invalid(format!("{len} bytes are not {width} by {height} pixels"))
        })
    }

    /// Its width in pixels.
    pub fn width(&self) -> u32 {
        self.0.width()
    }

    /// Its height in pixels.
    pub fn height(&self) -> u32 {
        self.0.height()
    }
}

impl fmt::Debug for Image {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Image({} by {})", self.width(), self.height())
    }
}

fn check_size((width, height): (u32, u32)) -> Result<(), Reason> {
    match (1..=MAX_PIXELS).contains(&(u64::from(width) * u64::from(height))) && width.max(height) <= MAX_SIDE {
        true => Ok(()),
        false => Err(format!("it is {width} by {height} pixels, and the limits are 1 to {MAX_PIXELS} in all and {MAX_SIDE} on a side").into()),
    }
}

fn decode(bytes: &[u8]) -> Result<Image, Reason> {
    let format = image::guess_format(bytes).ok().filter(ImageFormat::reading_enabled);
    let format = format.ok_or("it is not a PNG, JPEG, WebP, GIF or BMP file")?;
    let damaged = |error| {
        format!(
            "it is a damaged or unusual {} file ({error})",
            format.extensions_str()[0].to_uppercase()
        )
    };
    let (mut reader, mut limits) =
        (ImageReader::with_format(Cursor::new(bytes), format), Limits::default());
    limits.max_alloc = Some(16 * MAX_PIXELS);
    reader.limits(limits);
    let mut decoder = reader.into_decoder().map_err(damaged)?;
    check_size(decoder.dimensions())?;
    if format == ImageFormat::Jpeg && !is_whole(bytes) {
        return Err("it is a JPEG file that is cut short".into());
    }
    let orientation = decoder.orientation();
    let mut image = DynamicImage::from_decoder(decoder).map_err(damaged)?;
    orientation.into_iter().for_each(|it| image.apply_orientation(it));
    Ok(Image(image.into_rgb8()))
}

/// Whether a JPEG file has its end marker after its first scan. The decoder would paint what is missing grey.
fn is_whole(mut jpeg: &[u8]) -> bool {
    loop {
        jpeg = match *jpeg {
            [0xff, 0xda, ..] => return jpeg.windows(2).any(|marker| marker == [0xff, 0xd9]),
            // These segments may hold a thumbnail, with markers of its own.
            [0xff, 0xc0..=0xcf | 0xdb..=0xfe, high, low, ..] => {
                jpeg.get(2 + usize::from(u16::from_be_bytes([high, low]))..).unwrap_or_default()
            }
            [_, ref rest @ ..] => rest,
            [] => return false,
        }
    }
}

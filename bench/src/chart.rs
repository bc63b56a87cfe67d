//! Each ratio with its range beside its target, on a logarithmic scale.

use anyhow::Result;
use serde::Deserialize;

const ROW: usize = 18;
const TOP: usize = 52;
const LEFT: f64 = 520.0;
const WIDTH: f64 = 400.0;

/// The ends of the scale.
const RATIOS: [f64; 2] = [0.2, 50.0];

#[derive(Deserialize)]
struct Ratio {
    workload: String,
    case: String,
    measure: String,
    against: String,
    ratio: f64,
    range: [f64; 2],
    target: f64,
    met: bool,
}

fn x(ratio: f64) -> f64 {
    let [least, greatest] = RATIOS;
    (LEFT + WIDTH * (ratio.clamp(least, greatest) / least).log(greatest / least)).round()
}

impl Ratio {
    /// Of its case, only what tells it from the workload's others.
    fn label(&self) -> String {
        let parts = Vec::from_iter(self.case.split(", "));
        let case = match (&*self.workload, &parts[..]) {
            ("clean", [size, ..]) => size.split(" x ").last(),
            ("io", [.., last]) | (_, [_, _, _, _, _, .., last]) => Some(*last),
            _ => None,
        };
        let case = case.map(|case| format!(", {case}")).unwrap_or_default();
        format!("{}{case}: {} against {}", self.workload, self.measure.replace('-', " "), self.against)
    }
}

pub fn draw() -> Result<()> {
    let lines = serde_json::Deserializer::from_reader(std::io::stdin()).into_iter();
    let ratios: Vec<Ratio> = lines.collect::<Result<_, _>>()?;
    let (bottom, width) = (TOP + ROW * ratios.len(), LEFT + WIDTH + 100.0);
    println!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {}" font-family="sans-serif" font-size="12">
<rect width="100%" height="100%" fill="white"/>
<text x="{LEFT}" y="16">Dot: the median ratio. Line: its range. Bar: the target.</text>"#,
        bottom + 8
    );
    for tick in [0.25, 0.5, 1.0, 2.0, 5.0, 10.0, 25.0] {
        let (x, y) = (x(tick), TOP - 10);
        println!(r#"<path d="M{x} {y}V{bottom}" stroke="gainsboro"/>"#);
        println!(r#"<text x="{x}" y="{}" text-anchor="middle">{tick}x</text>"#, y - 4);
    }
    for (row, it) in ratios.iter().enumerate() {
        let (y, [least, greatest], ratio) = (TOP + ROW * row, it.range.map(x), it.ratio);
        let (colour, verdict) = if it.met { ("teal", "met") } else { ("crimson", "missed") };
        println!(r#"<text x="{}" y="{}" text-anchor="end">{}</text>"#, LEFT - 8.0, y + 4, it.label());
        println!(r#"<path d="M{} {}v14" stroke="black" stroke-width="2"/>"#, x(it.target), y - 7);
        println!(r#"<path d="M{least} {y}H{greatest}" stroke="{colour}" stroke-width="2"/>"#);
        println!(r#"<circle cx="{}" cy="{y}" r="4" fill="{colour}"/>"#, x(ratio));
        println!(r#"<text x="{}" y="{}" fill="{colour}">{ratio:.2} {verdict}</text>"#, LEFT + WIDTH + 10.0, y + 4);
    }
    println!("</svg>");
    Ok(())
}

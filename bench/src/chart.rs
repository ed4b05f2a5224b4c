//! A bar chart, as SVG.

const COLOURS: [&str; 3] = ["#8c96a3", "#1769c2", "#d3d9e0"];
const WIDTH: usize = 720;
const LEFT: usize = 90;
const LONGEST_BAR: f64 = 470.0;
const TOP: usize = 52;
const BAR: usize = 20;
const GROUP: usize = 3 * BAR + 16;

/// A group of three bars for each name.
pub fn bars(title: &str, series: [&str; 3], groups: &[(&str, [f64; 3])]) -> String {
    let height = TOP + groups.len() * GROUP;
    let largest = groups
        .iter()
        .flat_map(|(_, values)| *values)
        .fold(f64::MIN_POSITIVE, f64::max);
    let size = format!(r#"width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}""#);
    let mut svg = vec![
        format!(r#"<svg xmlns="http://www.w3.org/2000/svg" {size} role="img">"#),
        format!(r#"<title>{title}</title><rect width="100%" height="100%" fill="white"/>"#),
        r##"<g font-family="system-ui, sans-serif" font-size="13" fill="#1f2328">"##.to_owned(),
        format!(r#"<text x="16" y="30" font-size="16" font-weight="600">{title}</text>"#),
    ];
    for (place, (name, values)) in groups.iter().enumerate() {
        let top = TOP + place * GROUP;
        svg.push(format!(
            r#"<text x="16" y="{}" font-weight="600">{name}</text>"#,
            top + BAR + 14
        ));
        for (row, value) in values.iter().enumerate() {
            let y = top + row * BAR;
            let length = (value / largest * LONGEST_BAR) as usize + 1;
            svg.push(format!(
                r#"<rect x="{LEFT}" y="{y}" width="{length}" height="{}" fill="{}"/>"#,
                BAR - 2,
                COLOURS[row]
            ));
            svg.push(format!(
                r#"<text x="{}" y="{}">{value:.1} s, {}</text>"#,
                LEFT + length + 6,
                y + 14,
                series[row]
            ));
        }
    }
    svg.join("\n") + "\n</g>\n</svg>\n"
}

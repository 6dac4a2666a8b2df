//go:build linux

package bench

import (
	"errors"
	"fmt"
	"image/color"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"gonum.org/v1/plot"
	"gonum.org/v1/plot/font"
	"gonum.org/v1/plot/plotter"
	"gonum.org/v1/plot/vg"
	"gonum.org/v1/plot/vg/draw"
	"gonum.org/v1/plot/vg/vgsvg"

	"github.com/plinthdb/plinth/test/harness"
)

const chartWidth, chartHeight, legendWidth = 760, 260, 120

// The two programs' colours stay apart under colour blindness.
var (
	etcdColor   = color.RGBA{R: 0xd5, G: 0x5e, A: 0xff}
	serverColor = color.RGBA{G: 0x72, B: 0xb2, A: 0xff}
	stallColor  = color.Gray{Y: 0xe8}
)

func init() {
	plot.DefaultFont = font.Font{Typeface: "Liberation", Variant: "Sans"}
	plotter.DefaultFont = plot.DefaultFont
}

// save draws the plots side by side, and the last one's legend beside them.
func save(b *testing.B, name string, plots ...*plot.Plot) {
	if *chartDir == "" || b.Failed() {
		return
	}
	canvas := vgsvg.New(chartWidth, chartHeight)
	whole := draw.New(canvas)
	whole.SetColor(color.White) // for pages with a dark theme
	whole.Fill(whole.Path())
	tiles := draw.Tiles{Rows: 1, Cols: len(plots), PadX: 20, PadTop: 8, PadBottom: 8, PadLeft: 8, PadRight: legendWidth}
	legend := plots[len(plots)-1].Legend
	legend.Top, legend.Left, legend.Padding = true, true, 5
	legend.Draw(draw.Crop(whole, chartWidth-legendWidth+12, 0, 0, -40))
	for i, p := range plots {
		p.Legend = plot.NewLegend()
		p.Draw(tiles.At(whole, i, 0))
	}
	harness.Check(b, os.MkdirAll(*chartDir, 0o755))
	file, err := os.Create(filepath.Join(*chartDir, name))
	harness.Check(b, err)
	_, err = canvas.WriteTo(file)
	harness.Check(b, errors.Join(err, file.Close()))
}

type bar struct {
	name  string
	ratio float64
}

func drawRatios(b *testing.B, file, title string, bars []bar) {
	var names []string
	var values plotter.Values
	var figures plotter.XYLabels
	for _, bar := range slices.Backward(bars) { // the axis runs upwards
		figures.XYs = append(figures.XYs, plotter.XY{X: bar.ratio, Y: float64(len(names))})
		figures.Labels = append(figures.Labels, fmt.Sprintf("%.2f×", bar.ratio))
		names, values = append(names, bar.name), append(values, bar.ratio)
	}
	chart, err := plotter.NewBarChart(values, 16)
	harness.Check(b, err)
	chart.Horizontal, chart.Color, chart.LineStyle.Width = true, serverColor, 0
	labels, err := plotter.NewLabels(figures)
	harness.Check(b, err)
	labels.Offset = vg.Point{X: 5, Y: -3}
	parity, err := plotter.NewLine(plotter.XYs{{X: 1, Y: -0.5}, {X: 1, Y: float64(len(bars)) - 0.5}})
	harness.Check(b, err)
	parity.Color, parity.Dashes = etcdColor, []vg.Length{4, 3}

	p := plot.New()
	p.Title.Text = title
	p.Add(chart, parity, labels)
	p.NominalY(names...)
	p.X.Max *= 1.1   // room for the longest bar's label
	p.Y.Padding = 20 // a viewer that lacks the font picks a wider one
	p.Legend.Add("Plinth", chart)
	p.Legend.Add("etcd", parity)
	save(b, file, p)
}

// drawStall draws the latency of each read and write against the time at which it was sent.
func drawStall(b *testing.B, s stallScenario, run pair[map[string][]timing]) {
	const fastest, slowest = 0.1, 20_000 // ms
	panel := func(title, probe string) *plot.Plot {
		p := plot.New()
		p.Title.Text, p.X.Label.Text = title, "seconds"
		from, to := calm.Seconds(), (calm + s.length).Seconds()
		stall, err := plotter.NewPolygon(plotter.XYs{{X: from, Y: fastest}, {X: to, Y: fastest}, {X: to, Y: slowest}, {X: from, Y: slowest}})
		harness.Check(b, err)
		stall.Color, stall.Width = stallColor, 0
		p.Add(stall)
		p.Legend.Add("fsync stalls", stall)
		addTimings(b, p, "etcd", etcdColor, run.etcd[probe], fastest)
		addTimings(b, p, "Plinth", serverColor, run.server[probe], fastest)
		cross := &plotter.Scatter{GlyphStyle: draw.GlyphStyle{Color: color.Black, Radius: 4, Shape: draw.CrossGlyph{}}}
		p.Legend.Add("failed", cross)
		p.Y.Scale, p.Y.Tick.Length = plot.LogScale{}, 0
		p.Y.Tick.Marker = plot.ConstantTicks{
			{Value: 0.1, Label: "0.1 ms"}, {Value: 1, Label: "1 ms"}, {Value: 10, Label: "10 ms"},
			{Value: 100, Label: "100 ms"}, {Value: 1000, Label: "1 s"}, {Value: 10_000, Label: "10 s"},
		}
		return p
	}
	save(b, "stall-"+s.name+".svg", panel(s.title+"\nLatency of linearizable reads", "get"), panel(s.title+"\nLatency of writes", "write"))
}

// addTimings draws a line on which a slow request is a plateau for as long as its client waits, and a failed one a cross.
func addTimings(b *testing.B, p *plot.Plot, name string, ink color.Color, timings []timing, floor float64) {
	var points, failures plotter.XYs
	for _, t := range timings {
		y := max(millis(t.took), floor)
		points = append(points, plotter.XY{X: t.began.Seconds(), Y: y}, plotter.XY{X: (t.began + t.took).Seconds(), Y: y})
		if t.err != nil {
			failures = append(failures, points[len(points)-1])
		}
	}
	line, err := plotter.NewLine(points)
	harness.Check(b, err)
	line.Color = ink
	p.Add(line)
	p.Legend.Add(name, line)
	if len(failures) > 0 {
		crosses, err := plotter.NewScatter(failures)
		harness.Check(b, err)
		crosses.GlyphStyle = draw.GlyphStyle{Color: ink, Radius: 4, Shape: draw.CrossGlyph{}}
		p.Add(crosses)
	}
}

// drawNeighbour draws each put's latency against the time at which it was sent.
func drawNeighbour(b *testing.B, run pair[[]timing], floor []timing) {
	p := plot.New()
	p.Title.Text, p.X.Label.Text, p.Y.Label.Text = "Latency of puts while images are unpacked onto the same ext4 volume", "seconds", "ms"
	add := func(name string, ink color.Color, timings []timing) {
		var points plotter.XYs
		for some := range slices.Chunk(timings, 10) { // all of them would make a large file
			points = append(points, plotter.XY{X: some[0].began.Seconds(), Y: worstMillis(some)})
		}
		line, err := plotter.NewLine(points)
		harness.Check(b, err)
		line.Color = ink
		p.Add(line)
		p.Legend.Add(name, line)
	}
	add("etcd", etcdColor, run.etcd)
	add("Floor", color.Gray{Y: 0x99}, floor)
	add("Plinth", serverColor, run.server)
	save(b, "neighbour.svg", p)
}

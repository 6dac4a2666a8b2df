// Image writes Plinth's container image as an OCI archive, with no daemon and no base image.
// The same files and time give the same bytes.
//
// usage: image -name REPOSITORY:TAG -time UNIX_SECONDS -out FILE ARCH=BIN_DIR...
package main

import (
	"archive/tar"
	"bytes"
	"flag"
	"fmt"
	"io"
	"io/fs"
	"log"
	"os"
	"path/filepath"
	"strings"
	"time"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/layout"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/google/go-containerregistry/pkg/v1/types"
)

const bin = "usr/local/bin/"

func main() {
	name := flag.String("name", "", "the image's repository and tag")
	seconds := flag.Int64("time", 0, "the time of the image and its files")
	out := flag.String("out", "", "the archive to write")
	flag.Parse()
	if err := write(*name, time.Unix(*seconds, 0).UTC(), *out, flag.Args()); err != nil {
		log.Fatal(err)
	}
}

func write(name string, created time.Time, out string, builds []string) error {
	var index v1.ImageIndex = empty.Index
	for _, build := range builds {
		arch, dir, _ := strings.Cut(build, "=")
		platform := v1.Platform{OS: "linux", Architecture: arch}
		image, err := assemble(platform, dir, created)
		if err != nil {
			return fmt.Errorf("%s: %w", arch, err)
		}
		index = mutate.AppendManifests(index, mutate.IndexAddendum{Add: image, Descriptor: v1.Descriptor{Platform: &platform}})
	}
	scratch, err := os.MkdirTemp("", "layout")
	if err != nil {
		return err
	}
	defer func() { _ = os.RemoveAll(scratch) }()
	path, err := layout.Write(scratch, empty.Index)
	if err != nil {
		return err
	}
	err = path.AppendIndex(index, layout.WithAnnotations(map[string]string{
		"io.containerd.image.name":          name,
		"org.opencontainers.image.ref.name": name[strings.LastIndex(name, ":")+1:],
	}))
	if err != nil {
		return err
	}
	packed, err := pack(os.DirFS(scratch), created)
	if err != nil {
		return err
	}
	return os.WriteFile(out, packed, 0o644)
}

// pack archives a layout in name order, with nothing of the user or the time that built it.
func pack(files fs.FS, created time.Time) ([]byte, error) {
	var headers []tar.Header
	err := fs.WalkDir(files, ".", func(name string, entry fs.DirEntry, err error) error {
		if err != nil || name == "." {
			return err
		}
		header := tar.Header{Name: name, Typeflag: tar.TypeReg, Mode: 0o644}
		if entry.IsDir() {
			header = tar.Header{Name: name + "/", Typeflag: tar.TypeDir, Mode: 0o755}
		}
		headers = append(headers, header)
		return nil
	})
	if err != nil {
		return nil, err
	}
	return archive(headers, created, func(name string) ([]byte, error) { return fs.ReadFile(files, name) })
}

func assemble(platform v1.Platform, dir string, created time.Time) (v1.Image, error) {
	files, err := rootFS(dir, created)
	if err != nil {
		return nil, err
	}
	open := func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(files)), nil }
	layer, err := tarball.LayerFromOpener(open, tarball.WithMediaType(types.OCILayer), tarball.WithCompressedCaching)
	if err != nil {
		return nil, err
	}
	image := mutate.ConfigMediaType(mutate.MediaType(empty.Image, types.OCIManifestSchema1), types.OCIConfigJSON)
	image, err = mutate.ConfigFile(image, &v1.ConfigFile{
		OS: platform.OS, Architecture: platform.Architecture, Created: v1.Time{Time: created}, RootFS: v1.RootFS{Type: "layers"},
		// As in etcd's image, there is no entry point and the user is root, who owns kubeadm's data directory.
		Config: v1.Config{
			Cmd: []string{"/" + bin + "etcd"}, Env: []string{"PATH=/usr/local/bin"}, WorkingDir: "/var/lib/etcd",
			ExposedPorts: map[string]struct{}{"2379/tcp": {}, "2380/tcp": {}},
		},
	})
	if err != nil {
		return nil, err
	}
	return mutate.Append(image, mutate.Addendum{Layer: layer, History: v1.History{Created: v1.Time{Time: created}}})
}

// rootFS returns the image's whole file system.
func rootFS(dir string, created time.Time) ([]byte, error) {
	headers := []tar.Header{{Name: "tmp/", Typeflag: tar.TypeDir, Mode: 0o1777}}
	for _, name := range []string{"usr/", "usr/local/", bin, "var/", "var/lib/"} {
		headers = append(headers, tar.Header{Name: name, Typeflag: tar.TypeDir, Mode: 0o755})
	}
	headers = append(headers,
		tar.Header{Name: "var/lib/etcd/", Typeflag: tar.TypeDir, Mode: 0o700},
		tar.Header{Name: bin + "etcd", Typeflag: tar.TypeSymlink, Linkname: "plinth", Mode: 0o777})
	for _, name := range []string{"plinth", "etcdctl", "etcdutl"} {
		headers = append(headers, tar.Header{Name: bin + name, Typeflag: tar.TypeReg, Mode: 0o755})
	}
	return archive(headers, created, func(name string) ([]byte, error) { return os.ReadFile(filepath.Join(dir, filepath.Base(name))) })
}

// archive returns a tar file of the entries. It calls read for the content of each regular one.
func archive(headers []tar.Header, created time.Time, read func(name string) ([]byte, error)) ([]byte, error) {
	var buffer bytes.Buffer
	w := tar.NewWriter(&buffer)
	for _, header := range headers {
		var data []byte
		if header.Typeflag == tar.TypeReg {
			var err error
			if data, err = read(header.Name); err != nil {
				return nil, err
			}
		}
		header.Size, header.ModTime = int64(len(data)), created
		if err := w.WriteHeader(&header); err != nil {
			return nil, err
		}
		if _, err := w.Write(data); err != nil {
			return nil, err
		}
	}
	err := w.Close()
	return buffer.Bytes(), err
}

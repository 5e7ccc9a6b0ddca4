//go:build !unix

package snapshot

import (
	"io"
	"io/fs"
	"os"
)

const openFlags = os.O_RDONLY

func readFile(path string, limit int64) ([]byte, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	return io.ReadAll(io.LimitReader(f, limit+1))
}

func stat(path string) (metadata, error) { return metadataOf(os.Stat(path)) }

// lstat reports a Windows junction as a symbolic link. Go reports it as an irregular file.
func lstat(path string) (metadata, error) {
	m, err := metadataOf(os.Lstat(path))
	if m.kind&fs.ModeIrregular != 0 {
		if _, err := os.Readlink(path); err == nil {
			m.kind = fs.ModeSymlink
		} else {
			m.kind &^= fs.ModeIrregular
		}
	}
	return m, err
}

func metadataOf(info fs.FileInfo, err error) (metadata, error) {
	if err != nil {
		return metadata{}, err
	}
	modified := info.ModTime().UnixNano()
	return metadata{size: info.Size(), modified: modified, changed: modified, kind: info.Mode().Type()}, nil
}
